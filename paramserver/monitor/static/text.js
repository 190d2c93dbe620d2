// Names and arguments come from users and from other machines, so they only ever become text nodes, never markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const byId = (id) => document.getElementById(id);
export const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection, the focus and a scroll position outlast a refresh.
export function patch(parent, ...children) {
  const keyed = (nodes) => nodes.map((node, place) => [`${node.nodeName} ${node.dataset?.key ?? place}`, node]);
  const wanted = keyed([...html("div", {}, ...children).childNodes]);
  const keys = new Set(wanted.map(([key]) => key));
  const present = new Map();
  for (const [key, node] of keyed([...parent.childNodes])) {
    if (keys.has(key) && !present.has(key)) present.set(key, node);
    else node.remove();
  }
  wanted.forEach(([key, fresh], place) => {
    const node = present.get(key) ?? fresh;
    present.delete(key);
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
    if (node.type === "checkbox") node.checked = fresh.checked;
    if (node.isEqualNode(fresh)) return;
    if (node.nodeType === Node.TEXT_NODE) return void (node.data = fresh.data);
    for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
    patch(node, ...fresh.childNodes);
  });
}

export const STATES = {
  waiting: "Waiting for workers",
  training: "Training",
  script: "In the script",
  stalled: "Stalled",
  diverged: "Diverged",
  finished: "Finished",
  failed: "Failed",
  stopped: "Stopped",
  killed: "Killed",
  exited: "Exited",
  unreachable: "Unreachable",
  unknown: "No record",
};

export const hasEnded = (state) => ["finished", "failed", "stopped", "killed", "exited", "unknown"].includes(state);

export const whole = (value) => Math.round(value).toLocaleString("en");
export const percent = (part) => `${Math.round(100 * part)}%`;
export const rate = (value) => (value >= 100 ? whole(value) : value.toFixed(1));
export const known = (value, show) => (value == null ? "–" : show(value));
// The script may log a figure with the name of one of the page's own.
export const apart = (name, own) => (own.includes(name) ? `${name} (logged)` : name);

export function figure(value, digits = 4) {
  if (value === null) return "NaN or Inf";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function clock(seconds) {
  const when = new Date(seconds * 1000);
  const today = when.toDateString() === new Date().toDateString();
  const day = today ? "" : `${when.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} `;
  return day + when.toLocaleTimeString("en-GB");
}
