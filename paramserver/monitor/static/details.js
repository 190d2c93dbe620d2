// The parts of the page that are about one run.

import { STATES, apart, clock, duration, figure, hasEnded, html, known, percent, rate, size, svg, whole } from "./text.js";

const PARTS = { computing: "Computing", loading: "Loading data", server: "Server's update", network: "Network" };
const PARALLEL_PARTS = {
  ...PARTS,
  loading: "Loading data, and the script",
  server: "The optimizer",
  network: "Waiting for workers",
};
const OF_A_MACHINE = { computing: "Computing", loading: "Script", link: "Link", waiting: "Waiting" };
const OWN_FIGURES = ["Epoch", "Updates", "Samples/s", "Workers", "Time", "Time left"];
const NOT_MEASURED = "The gain shows once the server has also run a few such steps alone.";
const NO_CURVE = "For a curve, give the figure to `paramserver.log(loss=loss)` in the script.";
const LOGGED_ON_TOP = 3;

const card = (key, title, ...children) =>
  html("section", { id: key, "data-key": key }, html("h2", {}, title), ...children);
const none = (text) => html("p", { class: "faint" }, text);
const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));

function figureList(figures) {
  const item = ([name, value]) =>
    html("div", { "data-key": name }, html("dt", { title: name }, name), html("dd", { "data-name": name }, value));
  return html("dl", { class: "figures" }, ...figures.filter(Boolean).map(item));
}

function howToAdd({ worker_command: command }) {
  if (!command) return [];
  const secret = / (TOKEN|KEY)\b/.exec(command)?.[1];
  return [
    html("p", {}, "To add a worker, run this on its machine:"),
    html("pre", {}, command),
    secret && none(`${secret} is a secret, so it is not shown here. The server printed the whole command.`),
  ];
}

function preparing({ status }) {
  const item = ({ name, doing }) => html("li", { "data-key": name }, html("b", {}, name), html("span", {}, doing));
  const list = status?.preparing ?? [];
  return list.length > 0 && card("preparing", "Getting ready", html("ul", {}, ...list.map(item)));
}

export function heading({ name, state }) {
  const back = html("button", { id: "back" }, "Back to all runs");
  return html("div", { class: "title" }, html("h2", {}, name), html("span", { class: `state ${state}` }, STATES[state]), back);
}

export function notice(state, ...children) {
  return html("section", { id: "notice", "data-key": "notice", class: `note ${state}` }, ...children);
}

export function reason(run, details) {
  if (!run.reason) return null;
  return notice(
    run.state,
    html("p", {}, run.reason),
    details.next_step && html("p", { class: "faint" }, details.next_step),
    ...(run.state === "waiting" ? howToAdd(details) : []),
  );
}

export function progress(run, details, live) {
  const { status, logged, averaged } = details;
  const results = new Map(run.results);
  const names = logged.map(([name]) => name).filter((name) => name !== "loss");
  const figures = [
    results.has("loss") && ["Loss, recent mean", figure(results.get("loss"))],
    ...names.slice(0, LOGGED_ON_TOP).map((name) => {
      const label = results.has(`${name} (logged)`) ? `${name} (logged)` : name;
      return [apart(label, OWN_FIGURES) + (averaged.includes(name) ? ", recent mean" : ""), figure(results.get(label))];
    }),
    status && (!status.parallel || status.epochs) && live && ["Epoch", `${status.epoch + 1}${status.epochs ? ` of ${status.epochs}` : ""}`],
    ["Updates", whole(run.version)],
    status && live && ["Samples/s", known(status.samples_per_second, rate)],
    status && live && ["Workers", whole(status.workers.length)],
    live && status?.seconds_left != null ? ["Time left", duration(status.seconds_left)] : ["Time", known(run.seconds || null, duration)],
  ];
  // A record of release 0.2.0 has only the list.
  const change = status?.best_change === undefined ? status?.advice.at(-1) : status.best_change;
  const done = run.state === "finished" ? 1 : status?.done;
  const bar = { id: "done", class: run.state, max: 1, value: done, "aria-label": "Part of the run that is done" };
  return [
    html("section", { "aria-label": "Progress" }, figureList(figures), done != null && html("progress", bar)),
    live && status?.parallel && !results.size && html("section", { class: "faint" }, ...withCode(NO_CURVE)),
    live && preparing(details),
    change && html("section", { id: "advice", class: "note advice" }, html("h2", {}, "To make it faster"), ...withCode(change)),
  ];
}

function spread({ parallel }) {
  const calls = (count) => `${whole(count)} call${count === 1 ? "" : "s"}`;
  const target = ({ name, spread, whole: reasons, parts = [], fraction }) =>
    html(
      "li",
      {},
      html("b", {}, name),
      html(
        "div",
        {},
        html("div", {}, `${calls(spread)} spread`),
        parts.length > 0 && html("div", {}, `Only in part: ${parts.join(", ")}, with ${percent(fraction)} of its time`),
        ...Object.entries(reasons).map(([why, count]) =>
          html("div", { class: "faint" }, `${calls(count)} on the server alone, because ${why}`),
        ),
      ),
    );
  const gain = parallel.speedup_timed ? parallel.speedup : null;
  return card(
    "parallel",
    "How the work is spread",
    figureList([
      ["Computed by workers, lately", known(parallel.spread, percent)],
      ["Speed against the server alone, measured", known(gain, (times) => `${times.toFixed(2)} times`)],
    ]),
    parallel.spread > 0 && gain === null && none(NOT_MEASURED),
    html("ul", {}, ...parallel.targets.map(target)),
  );
}

function bar(parts, step) {
  let before = 0;
  const pieces = parts.map(([part, seconds]) => {
    before += seconds;
    return svg("rect", { class: part, x: percent((before - seconds) / step), width: "100%", height: "100%" });
  });
  return svg("svg", { class: "bar" }, ...pieces);
}

const total = (parts) => parts.reduce((sum, [, seconds]) => sum + seconds, 0);
const serversStep = (step) =>
  step && { computing: step.computing + step.server, loading: step.loading, waiting: step.network };

function stepOf(seconds) {
  const parts = Object.entries(seconds ?? {});
  const step = total(parts);
  if (!step) return null;
  const named = ([part, each]) => html("span", {}, html("i", { class: part }), `${OF_A_MACHINE[part]} ${percent(each / step)}`);
  return html("div", {}, bar(parts, step), html("div", { class: "legend" }, ...parts.map(named)));
}

function workers(run, details, live) {
  const { status } = details;
  const gone = new Map(status.departed.map((worker) => [worker.id, worker]));
  for (const worker of status.workers) gone.delete(worker.id);
  const server = status.parallel?.server;
  const all = [server, ...status.workers, ...status.departed].reduce((sum, each) => sum + (each?.samples ?? 0), 0);
  const columns = [
    ["Samples/s", "While it computes", (each) => known(each.samples_per_second || null, rate)],
    ["Share", "Samples in its latest share", (each) => known((!gone.has(each.id) && each.share) || null, whole)],
    ["Of all samples", "Its part of the work so far", (each) => known(all ? each.samples / all : null, percent)],
    !server &&
      status.mode !== "sync" && [
        "Staleness",
        "Mean / most, in updates",
        (each) => `${each.staleness_mean.toFixed(1)} / ${each.staleness_max}`,
      ],
    ["Sent", null, (each) => known(each.bytes_up, size)],
    ["Received", null, (each) => known(each.bytes_down, size)],
  ].filter(Boolean);
  const row = (key, name, each, kind) =>
    html(
      "tr",
      { class: kind, "data-key": key },
      html("td", {}, name, each.unused && html("div", { class: "unused" }, `Not used: ${each.unused}`)),
      ...columns.map(([label, , show]) => html("td", { "data-label": label }, show(each))),
      html("td", { class: "step" }, stepOf(each === server ? serversStep(status.step_seconds) : each.step_seconds)),
    );
  const awaited = new Set(live ? status.stalled?.workers : []);
  const note = ({ id, silent }) => (awaited.has(id) ? " (awaited)" : silent && live ? " (silent)" : "");
  const rows = [
    server && row("server", "The server", server, false),
    ...status.workers.map((each) => row(each.id, `${each.id} · ${each.name}${note(each)}`, each, false)),
    ...[...gone.values()]
      .slice(-5)
      .map((each) => row(each.id, `${each.id} · ${each.name}${hasEnded(run.state) ? "" : " (left)"}`, each, "gone")),
  ].filter(Boolean);
  const headings = columns.map(([label, title]) => html("th", { title }, label));
  headings.push(html("th", { class: "step" }, "Where its step goes"));
  const table = html(
    "table",
    {},
    html("thead", {}, html("tr", {}, html("th", {}, server ? "Machine" : "Worker"), ...headings)),
    html("tbody", {}, ...rows),
  );
  return card(
    "workers",
    server ? "Machines" : "Workers",
    rows.length ? html("div", { class: "scroll" }, table) : none("None has joined."),
    ...(live && !status.workers.length && run.state !== "waiting" ? howToAdd(details) : []),
  );
}

function split(status) {
  const parts = Object.entries(status.step_seconds);
  const step = total(parts);
  const remote = [...status.workers, ...status.departed].some((worker) => worker.remote);
  const names = status.parallel ? PARALLEL_PARTS : remote ? PARTS : { ...PARTS, network: "Passing messages" };
  const row = ([part, seconds]) =>
    html(
      "li",
      {},
      html("i", { class: part }),
      html("span", {}, names[part] ?? part),
      duration(seconds),
      html("b", {}, percent(seconds / step)),
    );
  const title = `${status.parallel ? "The server's step" : "A step"} takes ${duration(step)}`;
  const section = card("parts", title, bar(parts, step), html("ul", {}, ...parts.map(row)));
  section.classList.toggle("parallel", Boolean(status.parallel));
  return section;
}

function events(list) {
  const row = ({ time, warning, text }) =>
    html(
      "li",
      { "data-key": `${time} ${text}` },
      html("time", {}, clock(time)),
      html("span", { class: warning && "warning" }, text),
    );
  return card("events", "Events", html("ol", {}, ...list.map(row).reverse()));
}

function origin({ command, host, versions, directory }) {
  const used = Object.entries(versions ?? {}).map(([name, version]) => `${name} ${version}`);
  const where = host ? `${directory} on ${host}` : directory;
  return card("origin", command ? "How it was started" : "Where it is", command && html("pre", {}, command), none([where, ...used].join(" · ")));
}

export function cards(run, details, live) {
  const { status } = details;
  return [
    status?.parallel && spread(status),
    status && workers(run, details, live),
    status?.step_seconds && split(status),
    details.events.length > 0 && events(details.events),
    origin(details),
  ];
}
