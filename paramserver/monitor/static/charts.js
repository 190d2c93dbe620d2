// A point is [update, seconds, value]. One that stands for several updates has their mean as its value, and goes on
// with [first, last, low, the low's update, high, the high's update].

import { duration, figure, html, patch, svg, whole } from "./text.js";

const DOTTED_UP_TO = 40;
const READ_OUT_RUNS = 10;

const low = (point) => point[5] ?? point[2];
const high = (point) => point[7] ?? point[2];
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

// Round values that enclose from and to, about `count` steps apart.
function ticks(from, to, count, smallest = 0) {
  const rough = Math.max(smallest, to / count - from / count, Math.abs(to) * 1e-5) || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.floor(from / step);
  const steps = Math.min(2 * count, Math.max(1, Math.ceil(to / step) - first));
  return Array.from({ length: steps + 1 }, (_, index) => (first + index) * step).filter(Number.isFinite);
}

function logTicks(from, to) {
  if (to / from < 3) return ticks(from, to, 4);
  const [bottom, top] = [Math.log10(from), Math.log10(to)];
  if (top - bottom > 2.2) return ticks(bottom, top, 8, 1).map((power) => 10 ** power).filter(Number.isFinite);
  const all = [0, 1, 2, 3, 4].flatMap((up) => [1, 2, 5].map((factor) => factor * 10 ** (Math.floor(bottom) + up)));
  return all.filter((_, place) => all[place + 1] > from && !(all[place - 1] >= to));
}

function timeUnit(seconds) {
  return seconds > 3 * 3600 ? ["hours", 3600] : seconds > 240 ? ["minutes", 60] : ["seconds", 1];
}

export class Chart {
  #series = [];
  #pointer = null;
  #drawn = null;

  constructor(name) {
    this.name = name;
    this.logScale = false;
    this.value = html("span", { class: "value" });
    const toggle = html("button", { "aria-pressed": "false" }, "Log scale");
    this.picture = svg("svg", { role: "img", tabindex: 0 });
    this.readOut = html("div", { class: "read-out", hidden: "" });
    this.node = html(
      "section",
      { class: "chart" },
      html("div", { class: "title" }, html("h2", {}, name), this.value, toggle),
      html("div", { class: "plot" }, this.picture, this.readOut),
    );
    toggle.onclick = () => {
      toggle.setAttribute("aria-pressed", (this.logScale = !this.logScale));
      this.#draw();
    };
    const point = (x) => {
      this.#pointer = x;
      this.#read();
    };
    this.picture.onpointermove = this.picture.onpointerdown = (event) =>
      point(event.clientX - this.picture.getBoundingClientRect().left);
    // A finger hides what it points at, so its read-out stays when it lifts.
    this.picture.onpointerleave = (event) => event.pointerType === "touch" || point(null);
    this.picture.onblur = () => point(null);
    this.picture.onkeydown = (event) => {
      const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!way || !this.#drawn) return;
      const places = this.#series.flatMap(({ points }) => points.map(this.#drawn.x));
      const ahead = places.filter((x) => way * (x - (this.#pointer ?? -way * Infinity)) > 0.5);
      if (ahead.length) point(way > 0 ? least(ahead) : most(ahead));
    };
    new ResizeObserver(() => this.#draw()).observe(this.picture);
  }

  // Each of `series` has a run's name, colour, points, epochs and restarts.
  show(series, { byTime, value, marked, compared }) {
    patch(this.value, value);
    const same = (one, place) => ["points", "colour", "name"].every((key) => one[key] === this.#series[place][key]);
    const settled = byTime === this.byTime && marked === this.marked && compared === this.compared;
    if (settled && series.length === this.#series.length && series.every(same)) return;
    this.#series = series;
    Object.assign(this, { byTime, marked, compared });
    this.#draw();
  }

  #draw() {
    const { width, height } = this.picture.getBoundingClientRect();
    const all = this.#series.flatMap(({ points }) => points);
    if (!width || !all.length) return;
    const fits = (value) => !this.logScale || value > 0;
    const values = all.flatMap((point) => [low(point), point[2], high(point)]).filter(fits);
    this.picture.setAttribute("aria-label", `${this.name} against ${this.byTime ? "time" : "updates"}`);
    if (!values.length) {
      this.#drawn = null;
      const middle = { x: width / 2, y: height / 2, "text-anchor": "middle" };
      return this.picture.replaceChildren(svg("text", middle, "No value is above 0."));
    }
    const margin = least(values) === most(values) ? Math.abs(values[0]) / 10 : 0;
    const [from, to] = [least(values) - margin, most(values) + margin];
    const levels = this.logScale ? logTicks(from, to) : ticks(from, to, 5);
    const labels = levels.map((level) => figure(level, 6));
    const [left, right, top, bottom] = [14 + 7 * most(labels.map(({ length }) => length)), width - 8, 20, height - 38];
    const scale = this.logScale ? Math.log : (value) => value / 2;
    const [floor, ceiling] = [scale(levels[0]), scale(Math.max(levels.at(-1), most(values)))];
    const y = (value) => (fits(value) ? bottom - (bottom - top) * ((scale(value) - floor) / (ceiling - floor || 1)) : bottom);
    const along = (point) => point[this.byTime ? 1 : 0];
    const end = most(this.#series.map((one) => one.end[this.byTime ? 1 : 0])) || 1;
    const x = (point) => left + ((right - left) * along(point)) / end;
    const [unit, per] = this.byTime ? timeUnit(end) : ["updates", 1];
    const places = ticks(0, end / per, Math.max(4, Math.floor(width / (end / per >= 1e5 ? 80 : 60))), this.byTime ? 0 : 1)
      .map((value) => [value, x([value * per, value * per])])
      .filter(([, at]) => at <= right - 14);
    const hidden = all.some((point) => !fits(point[2])) ? "; values of 0 or less lie on the axis" : "";
    const path = (points, value) => points.map((point) => `${x(point).toFixed(1)},${y(value(point)).toFixed(1)}`);
    const marker = svg("g", {});
    this.picture.replaceChildren(
      ...levels.flatMap((level, place) => [
        svg("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
        svg("text", { class: "level", x: left - 6, y: y(level) + 4, "text-anchor": "end" }, labels[place]),
      ]),
      ...places.map(([value, at]) =>
        svg("text", { x: at, y: bottom + 16, "text-anchor": "middle" }, value % 1 ? figure(value) : whole(value)),
      ),
      svg("text", { class: "axis", x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, unit + hidden),
      ...this.#epochMarks(x, top, bottom, right),
      ...this.#restartMarks(x, top, bottom, right),
      ...this.#series
        .filter(({ points }) => points.some((point) => point.length > 3))
        .map(({ points, colour }) => {
          const outline = [...path(points, high), ...path(points, low).reverse()];
          return svg("polygon", { class: colour, points: outline.join(" ") });
        }),
      ...this.#series.flatMap(({ points, colour }) => [
        svg("polyline", { class: colour, points: path(points, (point) => point[2]).join(" ") }),
        ...points
          .slice(points.length > DOTTED_UP_TO ? -1 : 0)
          .map((point) => svg("circle", { class: colour, cx: x(point), cy: y(point[2]), r: 2.6 })),
      ]),
      marker,
    );
    this.picture.classList.toggle("crowded", this.#series.length > 1);
    this.#drawn = { x, y, top, bottom, width, marker };
    this.#read();
  }

  // Of one run, at the end of each epoch, or of every second, fifth and so on where their labels would touch.
  #epochMarks(x, top, bottom, right) {
    const ends = this.#series.find(({ id }) => id === this.marked)?.epochs ?? [];
    if (!ends.length) return [];
    const [last, ...end] = ends.at(-1);
    const room = 12 + 7 * String(last + 1).length;
    const stride = ticks(0, last + 1, Math.max(1, Math.floor((x(end) - x([0, 0])) / room)), 1)[1];
    const marks = [];
    let [free, next] = [40 + room / 2, stride];
    for (const [epoch, ...place] of ends) {
      if (epoch + 1 < next) continue;
      const at = x(place);
      next = stride * (Math.floor((epoch + 1) / stride) + 1);
      if (at < free || at > right) continue;
      free = at + room - 4;
      marks.push(
        svg("line", { class: "epoch", x1: at, x2: at, y1: top - 2, y2: bottom }),
        svg("text", { class: "epoch", x: at, y: top - 9, "text-anchor": "middle" }, epoch + 1),
      );
    }
    return marks.length ? [svg("text", { class: "epoch", x: 0, y: top - 9 }, "epoch"), ...marks] : [];
  }

  #restartMarks(x, top, bottom, right) {
    const places = (this.#series.find(({ id }) => id === this.marked)?.restarts ?? []).map(x).filter((at) => at <= right);
    const label = (at) => ({ class: "restart", y: top + 12, ...(at + 60 < right ? { x: at + 4 } : { x: at - 4, "text-anchor": "end" }) });
    return [
      ...places.map((at) => svg("line", { class: "restart", x1: at, x2: at, y1: top, y2: bottom })),
      ...places.slice(-1).map((at) => svg("text", label(at), "restart")),
    ];
  }

  #read() {
    this.readOut.hidden = this.#pointer === null || !this.#drawn;
    this.#drawn?.marker.replaceChildren();
    if (this.readOut.hidden) return;
    const { x, y, top, bottom, width, marker } = this.#drawn;
    const away = (point, from) => Math.abs(x(point) - from);
    const nearest = (points, from) => points.reduce((a, b) => (away(b, from) < away(a, from) ? b : a));
    const chosen = nearest(this.#series.flatMap(({ points }) => points), this.#pointer);
    const at = x(chosen);
    const found = this.#series
      .filter(({ points }) => x(points[0]) - 4 <= at && at <= x(points.at(-1)) + 4)
      .map((one) => ({ ...one, point: nearest(one.points, at) }))
      .sort((a, b) => b.point[2] - a.point[2]);
    marker.append(
      svg("line", { class: "pointer", x1: at, x2: at, y1: top, y2: bottom }),
      ...found.map(({ point, colour }) => svg("circle", { class: colour, cx: x(point), cy: y(point[2]), r: 4 })),
    );
    const where = (point) =>
      point.length > 3 ? `mean of updates ${whole(point[3])} to ${whole(point[4])}` : `update ${whole(point[0])}`;
    const line = (...children) => html("div", {}, ...children);
    const faint = (text) => html("span", { class: "faint" }, text);
    const rows = this.compared
      ? found.slice(0, READ_OUT_RUNS).map(({ name, colour, point }) =>
          line(
            html("i", { class: `stroke ${colour}` }),
            html("b", {}, figure(point[2])),
            html("span", { class: "name" }, name),
            faint(this.byTime ? duration(point[1]) : whole(point[0])),
          ),
        )
      : [
          line(html("b", {}, figure(chosen[2])), faint(`at ${duration(chosen[1])}`)),
          line(faint(where(chosen))),
          chosen.length > 3 && line(faint(`highest ${figure(chosen[7])}, at ${whole(chosen[8])}`)),
          chosen.length > 3 && line(faint(`lowest ${figure(chosen[5])}, at ${whole(chosen[6])}`)),
        ];
    patch(this.readOut, ...rows, found.length > READ_OUT_RUNS && line(faint(`and ${found.length - READ_OUT_RUNS} more`)));
    const { offsetWidth: wide, offsetHeight: tall } = this.readOut;
    this.readOut.style.top = `${y(high(chosen)) < (top + bottom) / 2 ? Math.max(0, bottom - tall - 4) : top}px`;
    this.readOut.style.left = `${Math.max(0, at + 12 + wide <= width ? at + 12 : at - 12 - wide)}px`;
  }
}
