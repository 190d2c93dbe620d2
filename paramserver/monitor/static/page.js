// Names of workers and metrics come from other machines, so they only ever become text nodes, never markup.
"use strict";

const REFRESH_MS = 1000;
const STATES = { training: "Training", waiting: "Waiting for workers", script: "Between loops" };
const PARTS = { computing: "Computing", loading: "Loading data", server: "Server's update", network: "Network" };

let latest = null;

const byId = (id) => document.getElementById(id);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (part) => `${Math.round(100 * part)}%`;
const rate = (value) => (value >= 100 ? whole(value) : value.toFixed(1));
const known = (value, show) => (value === null ? "–" : show(value));

function figure(value) {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function showFigures(run) {
  const figures = {
    Loss: known(run.latest_loss, figure),
    Epoch: `${run.epoch + 1}${run.epochs ? ` of ${run.epochs}` : ""}`,
    Updates: whole(run.version),
    "Samples/s": known(run.samples_per_second, rate),
    Workers: whole(run.workers.length),
    "Time left": known(run.seconds_left, duration),
  };
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) =>
      html("div", {}, html("dt", {}, name), html("dd", { "data-name": name }, value)),
    ),
  );
  byId("done").hidden = run.done === null;
  byId("done").value = run.done ?? 0;
}

// Round values that enclose low and high, about `count` steps apart.
function ticks(low, high, count, least = 0) {
  const rough = Math.max(least, (high - low) / count, Math.abs(high) * 1e-3) || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.floor(low / step);
  const steps = Math.min(2 * count, Math.max(1, Math.ceil(high / step) - first));
  return Array.from({ length: steps + 1 }, (_, index) => (first + index) * step);
}

function plot(chart, points) {
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [52, width - 6, 8, height - 22];
  const values = points.map(([, value]) => value);
  const levels = ticks(Math.min(...values), Math.max(...values), 5);
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const x = (version) => left + ((right - left) * (version - first)) / (last - first || 1);
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const versions = ticks(first, last, Math.max(4, Math.floor(width / 80)), 1);
  chart.replaceChildren(
    ...levels.flatMap((level) => [
      svg("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, figure(level)),
    ]),
    ...versions
      .filter((version) => version >= first && x(version) <= right - 16)
      .map((version) => svg("text", { x: x(version), y: height - 4, "text-anchor": "middle" }, whole(version))),
    svg("polyline", { points: points.map(([version, value]) => `${x(version)},${y(value)}`).join(" ") }),
    svg("circle", { cx: x(last), cy: y(values.at(-1)), r: 3 }),
  );
}

function showCurves(run) {
  const curves = run.curves
    .map(([name, points]) => [name, points.filter(([, value]) => value !== null)])
    .filter(([, points]) => points.length);
  const charts = curves.map(([name]) => svg("svg", { role: "img", "aria-label": `${name} against updates` }));
  byId("curves").replaceChildren(
    ...curves.map(([name, points], index) =>
      html("section", {}, html("h2", {}, name, html("span", {}, figure(points.at(-1)[1]))), charts[index]),
    ),
  );
  // Only now do the charts have a size.
  curves.forEach(([, points], index) => plot(charts[index], points));
}

function workerRow(worker, gone) {
  const time = worker.seconds_busy + worker.seconds_waiting;
  const note = gone ? " (left)" : worker.silent ? " (silent)" : "";
  const cells = [
    rate(worker.samples_per_second),
    whole(worker.share),
    `${worker.staleness_mean.toFixed(1)} / ${worker.staleness_max}`,
    size(worker.bytes_up),
    size(worker.bytes_down),
    time ? percent(worker.seconds_busy / time) : "–",
  ];
  const headings = document.querySelectorAll("th");
  return html(
    "tr",
    { class: gone ? "gone" : "" },
    html("td", {}, `${worker.id} · ${worker.name}${note}`),
    ...cells.map((cell, index) => html("td", { "data-label": headings[index + 1].textContent }, cell)),
  );
}

function showWorkers(run) {
  const gone = new Map(run.departed.map((worker) => [worker.id, worker]));
  for (const worker of run.workers) gone.delete(worker.id);
  const rows = [
    ...run.workers.map((worker) => workerRow(worker, false)),
    ...[...gone.values()].slice(-5).map((worker) => workerRow(worker, true)),
  ];
  const none = html("tr", { class: "none" }, html("td", { colspan: 7 }, "None has joined yet."));
  byId("workers").replaceChildren(...(rows.length ? rows : [none]));
}

function showSplit(run) {
  const parts = Object.entries(run.step_seconds ?? {});
  const step = parts.reduce((sum, [, seconds]) => sum + seconds, 0);
  const names = run.workers.some((worker) => worker.remote) ? PARTS : { ...PARTS, network: "Passing messages" };
  byId("split").replaceChildren(
    ...parts.map(([part, seconds]) => {
      const piece = html("div", { class: part });
      piece.style.width = `${(100 * seconds) / step}%`;
      return piece;
    }),
  );
  const rows = parts.map(([part, seconds]) =>
    html(
      "li",
      {},
      html("i", { class: part }),
      html("span", {}, names[part]),
      duration(seconds),
      html("b", {}, percent(seconds / step)),
    ),
  );
  byId("parts").replaceChildren(...(rows.length ? rows : [html("li", { class: "none" }, "Not measured yet.")]));
}

function showWords(run) {
  const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));
  byId("advice").replaceChildren(...run.advice.map((text) => html("p", {}, ...withCode(text))));
  byId("events").replaceChildren(
    ...[...run.events].reverse().map((event) => {
      const time = html("time", {}, new Date(event.time * 1000).toLocaleTimeString("en-GB"));
      return html("li", {}, time, html("span", { class: event.warning ? "warning" : "" }, event.text));
    }),
  );
}

function showState(text, live) {
  if (byId("state").textContent !== text) byId("state").textContent = text;
  byId("state").className = live ? "live" : "";
}

function show(run) {
  document.title = `${run.done === null ? "" : `${percent(run.done)} · `}paramserver`;
  byId("about").textContent = `${run.name} · ${run.mode} · compress ${run.compress}`;
  showState(STATES[run.state], run.state !== "waiting");
  for (const part of [showFigures, showWords, showWorkers, showSplit, showCurves]) part(run);
}

async function refresh() {
  // A tab that nobody sees costs the server nothing.
  if (!document.hidden) {
    const run = await fetch("state.json", { signal: AbortSignal.timeout(10 * REFRESH_MS) })
      .then((response) => response.json())
      .catch(() => null);
    setTimeout(refresh, REFRESH_MS);
    if (run) show((latest = run));
    else showState("The run has ended, or cannot be reached", false);
  } else {
    setTimeout(refresh, REFRESH_MS);
  }
}

addEventListener("resize", () => latest && showCurves(latest));
refresh();
