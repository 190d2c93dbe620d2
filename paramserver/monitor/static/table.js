// The table of several runs.

import { STATES, apart, duration, figure, html, known, whole } from "./text.js";

const LISTED_AT_FIRST = 200;
const NAME_PX = 260;
const COLUMN_PX = 90;
const LONG = 20;

function columnsOf(overview, figures) {
  return [
    { key: "run", label: "Run", of: (run) => run.name },
    { key: "state", label: "State", of: (run) => run.state, text: true },
    { key: "updates", label: "Updates", of: (run) => run.version, show: whole },
    { key: "time", label: "Time", of: (run) => run.seconds, show: (seconds) => known(seconds || null, duration) },
    ...figures.map((name) => ({
      key: `figure ${name}`,
      label: apart(name, ["Run", "State", "Updates", "Time"]),
      of: (run) => new Map(run.results).get(name),
      show: (value) => (value === undefined ? "–" : figure(value)),
    })),
    ...overview.arguments.map((label, place) => ({
      key: `argument ${label}`,
      label,
      of: (run) => (run.arguments ? run.arguments[place] : undefined),
      show: (value) => (value === undefined ? "?" : (value ?? "–")),
      text: true,
    })),
  ];
}

// `colourOf` gives the classes of a run's curves, if they are drawn.
export function table(overview, runs, figures, view, colourOf, width) {
  const columns = columnsOf(overview, figures);
  const sorted = columns.find(({ key }) => key === view.sort?.key);
  const order = (a, b) => (Number.isFinite(a - b) ? a - b : String(a).localeCompare(b, "en", { numeric: true }));
  if (sorted) {
    const missing = (run) => sorted.of(run) == null;
    runs.sort((a, b) => missing(a) - missing(b) || view.sort.way * order(sorted.of(a), sorted.of(b)));
  }
  const heading = (column) =>
    html(
      "th",
      { class: column.text && "text", "aria-sort": column === sorted && (view.sort.way > 0 ? "ascending" : "descending") },
      html("button", { "data-sort": column.key }, column.label),
    );
  const row = (run) => {
    const colour = colourOf(run.id);
    const box = { type: "checkbox", "data-tick": run.id, "aria-label": `Draw ${run.name}`, checked: Boolean(colour) && "" };
    const name = html("button", { "data-open": run.id, "aria-expanded": String(run.id === view.opened) }, run.name);
    return html(
      "tr",
      { "data-key": run.id, class: run.id === view.opened && "opened" },
      html("td", {}, html("div", { class: `name ${colour ?? ""}` }, html("input", box), html("i", { class: "stroke" }), name)),
      html("td", { class: "text" }, html("span", { class: `state ${run.state}`, title: run.reason }, STATES[run.state])),
      ...columns.slice(2).map(({ label, of, show, text }) => {
        const shown = show(of(run));
        const kinds = [text && "text", shown.length > LONG && "long"].filter(Boolean).join(" ");
        return html("td", { class: kinds, "data-label": label }, shown);
      }),
    );
  };
  const listed = view.allRuns ? runs : runs.slice(0, LISTED_AT_FIRST);
  // Where the columns would not fit, each run gets a few lines.
  const stacked = NAME_PX + COLUMN_PX * (columns.length - 1) > width;
  const parts = [html("thead", {}, html("tr", {}, ...columns.map(heading))), html("tbody", {}, ...listed.map(row))];
  return html(
    "section",
    { "aria-label": "Runs" },
    html("div", { class: "scroll" }, html("table", { class: stacked && "stacked" }, ...parts)),
    listed.length < runs.length && html("button", { id: "all-runs" }, `List all ${whole(runs.length)} runs`),
    html(
      "p",
      { class: "faint" },
      "The loss and other figures of single batches are recent means. The rest are the latest. ",
      "Choose a name for that run's details, or a heading to sort.",
    ),
  );
}
