// Keeps the page current: for one run, or for several that share the charts.

import { Chart } from "./charts.js";
import * as details from "./details.js";
import { table } from "./table.js";
import { STATES, byId, clock, figure, hasEnded, html, patch, percent } from "./text.js";

const REFRESH_MS = 1000;
const COLOURS = 10;
const STROKES = 4;
const RUNS_AT_FIRST = 20;
const CHARTS_AT_FIRST = 12;

let overview = null;
let answeredAt = null;
let unreachable = false;
let endings = 0;
const view = { opened: null, byTime: false, allCharts: false, allRuns: false, sort: null, seek: false };
const seen = new Set();
// The runs that are drawn. Each has a number that no other has, for its colour and stroke.
const ticked = new Map();
const curves = new Map();
const charts = new Map();

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const newestFirst = (runs) => [...runs].sort((a, b) => (b.began ?? 0) - (a.began ?? 0));
const compared = () => overview.runs.length > 1;
const drawn = () => overview.runs.filter(({ id }) => !compared() || ticked.has(id));

function colour(id) {
  const number = compared() ? ticked.get(id) : 0;
  return number === undefined ? null : `run-${number % COLOURS} stroke-${Math.floor(number / COLOURS) % STROKES}`;
}

function tick(id) {
  const taken = new Set(ticked.values());
  let number = 0;
  while (taken.has(number)) number += 1;
  ticked.set(id, number);
}

async function get(route, seconds = 10) {
  const response = await fetch(route, { signal: AbortSignal.timeout(1000 * seconds) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

function adopt(fresh) {
  [overview, answeredAt, unreachable] = [fresh, Date.now() / 1000, false];
  newestFirst(fresh.runs).forEach(({ id }, place) => {
    if (!seen.has(id) && place < RUNS_AT_FIRST) tick(id);
    seen.add(id);
  });
}

function showCharts(opened) {
  const series = new Map();
  for (const run of drawn()) {
    const { curves: own = [], epochs = [], restarts = [] } = curves.get(run.id) ?? {};
    const end = [0, 1].map((axis) => Math.max(0, ...own.map(({ points }) => points.at(-1)[axis])));
    for (const { name, points, logged } of own) {
      const one = { id: run.id, name: run.name, colour: colour(run.id), points, epochs, restarts, logged, end };
      series.set(name, [...(series.get(name) ?? []), one]);
    }
  }
  const rank = (name) => (name === "loss" ? 0 : series.get(name)[0].logged ? 1 : 2);
  const all = [...series.keys()].sort((a, b) => rank(a) - rank(b));
  const names = view.allCharts ? all : all.slice(0, CHARTS_AT_FIRST);
  const parent = byId("curves");
  for (const [name, chart] of charts) if (!names.includes(name)) chart.node.remove();
  const results = new Map(compared() ? [] : opened?.results);
  names.forEach((name, place) => {
    if (!charts.has(name)) charts.set(name, new Chart(name));
    const { node } = charts.get(name);
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
  for (const name of names) {
    const kind = series.get(name)[0].logged && !overview.details?.averaged.includes(name) ? "latest" : "recent mean";
    charts.get(name).show(series.get(name), {
      byTime: view.byTime,
      value: results.has(name) ? `${kind} ${figure(results.get(name))}` : "",
      marked: drawn().length === 1 ? drawn()[0].id : opened?.id,
      compared: compared(),
    });
  }
  const sampled = drawn().filter(({ id }) => curves.get(id)?.sampled).length;
  const banded = names.some((name) => series.get(name).some(({ points }) => points.some(({ length }) => length > 3)));
  const band = banded ? "Each line is a mean over a few updates, and its band holds their extremes." : "";
  patch(byId("hint"), sampled ? `Still reading ${sampled} of the runs. So far their curves are samples.` : band);
  const count = drawn().length;
  patch(byId("drawn"), compared() && (count === 1 ? drawn()[0].name : `The ${count} ticked runs`));
  byId("controls").hidden = !names.length;
  byId("more").hidden = names.length === all.length;
  patch(byId("more"), `Show all ${all.length} charts`);
}

function show() {
  const opened = overview.runs.find(({ id }) => id === overview.details?.id && (!compared() || id === view.opened));
  const single = !compared() && opened;
  const lost = unreachable && !(single && hasEnded(opened.state));
  const state = lost ? "unreachable" : single ? opened.state : null;
  const status = opened && overview.details.status;
  const live = Boolean(opened) && !lost && !hasEnded(opened.state) && opened.state !== "unreachable";
  const done = state === "training" && status?.done != null ? percent(status.done) : STATES[state];
  document.title = done ? `${done} · paramserver` : "paramserver";
  const about = single ? [opened.name, status?.parallel ? "parallel" : status?.mode, status && `compress ${status.compress}`] : [`${overview.runs.length} runs`];
  patch(byId("about"), about.filter(Boolean).join(" · "));
  patch(byId("state"), STATES[state]);
  byId("state").className = state ? `state ${state}` : "";
  const silence = details.notice(
    "unreachable",
    html("p", {}, `There has been no answer since ${clock(answeredAt)}, so this is how things stood then.`),
    html(
      "p",
      { class: "faint" },
      "The program that serves this page may have been killed, or the network is down. The page goes on when it is ",
      "back. On its machine, ",
      html("code", {}, "paramserver show"),
      " says how each run ended.",
    ),
  );
  const problems = overview.problems.map((text) => html("p", {}, text));
  const reason = opened && !lost && details.reason(opened, overview.details);
  patch(
    byId("notices"),
    lost ? silence : single && reason,
    problems.length > 0 && html("section", { id: "problems", "data-key": "problems", class: "note" }, ...problems),
  );
  const figures = overview.figures.slice(0, view.allCharts ? undefined : CHARTS_AT_FIRST);
  const width = document.querySelector("main").clientWidth;
  patch(byId("runs"), compared() && table(overview, newestFirst(overview.runs), figures, view, colour, width));
  const progress = opened ? details.progress(opened, overview.details, live) : [];
  patch(byId("progress"), ...(single ? progress : []));
  patch(byId("chosen"), ...(opened && !single ? [details.heading(opened), reason, ...progress] : []));
  showCharts(opened);
  patch(byId("details"), ...(opened ? details.cards(opened, overview.details, live) : []));
  if (opened && view.seek) byId("chosen").scrollIntoView();
  view.seek &&= !opened;
}

async function load() {
  const before = endings;
  const fresh = await get(view.opened ? `runs.json?run=${view.opened}` : "runs.json").catch(() => null);
  // The run's ending has arrived meanwhile, and is newer.
  if (before !== endings) return;
  if (fresh) adopt(fresh);
  else unreachable = true;
  if (!overview) return patch(byId("state"), STATES.unreachable);
  const stale = drawn().filter(({ id, stamp }) => curves.get(id)?.stamp !== stamp || curves.get(id).sampled);
  const wanted = new Set(drawn().map(({ id }) => id));
  if (fresh) {
    for (const id of curves.keys()) if (!wanted.has(id)) curves.delete(id);
    const loads = stale.map(async ({ id }) => {
      const found = await get(`curves.json?run=${id}`, 60).catch(() => null);
      if (found && before === endings) curves.set(id, found);
    });
    await Promise.race([Promise.all(loads), pause(REFRESH_MS / 4)]);
    show();
    await Promise.all(loads);
  }
  show();
}

async function refresh() {
  for (;;) {
    // A tab that nobody sees costs the server nothing.
    if (!document.hidden || !overview) await load().catch(reportError);
    await pause(REFRESH_MS);
  }
}

// The server answers this as it closes. It is gone before the next refresh, and a hidden tab makes none.
async function awaitEnding() {
  for (;;) {
    const ending = await get("ending.json", 30).catch(() => pause(REFRESH_MS));
    if (ending) {
      endings += 1;
      adopt(ending.overview);
      curves.set(overview.runs[0].id, ending.curves);
      show();
      await pause(REFRESH_MS);
    }
  }
}

addEventListener("click", ({ target }) => {
  const { axis, sort, open, tick: box } = target.dataset;
  if (axis) {
    view.byTime = axis === "time";
    for (const button of byId("axis").children) button.setAttribute("aria-pressed", button === target);
  } else if (sort) view.sort = { key: sort, way: view.sort?.key === sort ? -view.sort.way : 1 };
  else if (open) Object.assign(view, { opened: open, seek: true });
  else if (box) target.checked ? tick(box) : ticked.delete(box);
  else if (target.id === "back") {
    view.opened = null;
    scrollTo(0, 0);
  } else if (target.id === "more") view.allCharts = true;
  else if (target.id === "all-runs") view.allRuns = true;
  else return;
  show();
  if (open || box) load();
});

addEventListener("resize", () => overview && show());

refresh();
awaitEnding();
