// Charts. Each also says its figures in text, so none needs a pointer or an eye for colour.

import { h, svg } from "./dom.js";
import { number } from "./format.js";

const [HEIGHT, LEAST_SECONDS] = [190, 60];
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 14, 14, 24];
const colour = (at) => ({ "--colour": `var(--series-${at % 7})` });

/** From a value to a CSS percentage, over the range of these values. */
export function scaleOf(values, margin = 0) {
  const known = values.filter(Number.isFinite);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  return (value) => 100 * (high > low ? margin + ((1 - 2 * margin) * (value - low)) / (high - low) : margin && 0.5);
}

export const stretch = (name, from, to, attributes = {}) =>
  h(`i.${name}`, { ...attributes, style: { left: `${Math.min(from, to)}%`, width: `${Math.abs(to - from)}%` } });

export const mark = (name, at, title) => h(`i.${name}`, { title, style: { left: `${at}%` } });

export const row = (label, marks, text) =>
  h(".bar-row", h("span.clip", label), h(".track", marks), h("span.figure", text));

/** Rows of `label`, `value`, and perhaps `text`, `tone`, and a `tick` to compare with. */
export function bars(rows, format = number, reach = 0) {
  const at = scaleOf([0, reach, ...rows.flatMap((each) => [each.value, each.tick])]);
  const marks = ({ value, tick, tone = value < 0 ? "bad" : "" }) => [
    stretch(`bar.${tone}`, at(0), at(value ?? 0)),
    Number.isFinite(tick) && mark("tick", at(tick)),
  ];
  return h(
    ".bars",
    rows.map((each) => row(each.label, marks(each), each.text ?? format(each.value))),
  );
}

/** Rows of `label`, `value`, `low`, `high`, `text` and `tone`, beside a line at 0. */
export function intervals(rows) {
  const at = scaleOf([0, ...rows.flatMap((each) => [each.value, each.low, each.high])], 0.05);
  const marks = ({ value, low, high, tone = "" }) => [
    mark("zero", at(0), "0"),
    low != null && high != null && stretch(`whisker.${tone}`, at(low), at(high)),
    value != null && mark(`dot.${tone}`, at(value)),
  ];
  return h(
    ".bars.tall",
    rows.map((each) => row(each.label, marks(each), each.text)),
  );
}

/** Rows of `label`, `text`, and either a `total` from 0 or a `change` from the row before. */
export function waterfall(rows) {
  let level = 0;
  const ends = rows.map((each) => ("total" in each ? [0, (level = each.total)] : [level, (level += each.change)]));
  const at = scaleOf(ends.flat());
  const tone = (each) => ("total" in each ? "muted" : each.change < 0 ? "bad" : "");
  return h(
    ".bars",
    rows.map((each, place) => row(each.label, stretch(`bar.${tone(each)}`, ...ends[place].map(at)), each.text)),
  );
}

/** `series` have a `name` and a value or null for each of `times`. `turns` are times with a text. */
export function lines(title, times, series, { format = number, turns = [], least = 0 } = {}) {
  const plot = h(".plot", {
    tabindex: 0,
    role: "img",
    "aria-label": `${title}. The arrow keys step through the times.`,
  });
  const legend = h(".legend");
  const cursor = svg("line.cursor", { y1: TOP, y2: HEIGHT - BOTTOM });
  const known = series.flatMap((each) => each.values).filter(Number.isFinite);
  const ticks = ticksOf(Math.min(0, ...known), Math.max(least, ...known));
  const last = times.length - 1;
  const start = Math.min(times[0], times[last] - LEAST_SECONDS);
  const [across, up] = [scaleOf([start, times[last]]), scaleOf(ticks)];
  const y = (value) => HEIGHT - BOTTOM - (up(value) / 100) * (HEIGHT - TOP - BOTTOM);
  const x = (time) => LEFT + (across(time) / 100) * (plot.clientWidth - LEFT - RIGHT);
  const clock = (time) =>
    new Date(1000 * time)
      .toISOString()
      .slice(...clockDigits(times[last] - start))
      .replace("T", " ");
  let current = last;

  function point(place) {
    current = Math.max(0, Math.min(place ?? last, last));
    cursor.setAttribute("transform", `translate(${x(times[current])})`);
    cursor.setAttribute("visibility", place == null ? "hidden" : "visible");
    const entry = (each, at) =>
      h("span", h("i.key", { style: colour(at) }), each.name, h("b", format(each.values[current])));
    legend.replaceChildren(...series.map(entry), h("span.note", `at ${clock(times[current])} UTC`));
  }

  function draw() {
    const shares = plot.clientWidth < 420 ? [0, 0.5, 1] : [0, 0.25, 0.5, 0.75, 1];
    const path = (values) =>
      values
        .map((value, at) =>
          value == null ? "" : `${values[at - 1] == null ? "M" : "L"}${x(times[at])} ${y(value)}h0.01`,
        )
        .join("");
    plot.replaceChildren(
      svg(
        "svg",
        { width: "100%", height: HEIGHT },
        ticks.map((tick) => [
          svg(`line.${tick ? "grid" : "axis"}`, { x1: LEFT, x2: plot.clientWidth - RIGHT, y1: y(tick), y2: y(tick) }),
          svg("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
        ]),
        shares.map((share) => {
          const time = start + share * (times[last] - start);
          return svg(
            "text",
            { x: x(time), y: HEIGHT - 5, "text-anchor": { 0: "start", 1: "end" }[share] ?? "middle" },
            clock(time),
          );
        }),
        turns.map(({ time, text }) => [
          svg("line.turn", { x1: x(time), x2: x(time), y1: TOP, y2: HEIGHT - BOTTOM }),
          svg("text", { x: x(time), y: TOP - 4, "text-anchor": "middle" }, text),
        ]),
        series.map((each, at) => svg("path.line", { d: path(each.values), style: colour(at) })),
        series.map(
          ({ values }, at) =>
            values[last] != null && svg("circle", { cx: x(times[last]), cy: y(values[last]), r: 3, style: colour(at) }),
        ),
        cursor,
      ),
    );
  }

  plot.addEventListener("pointermove", (event) => {
    const gaps = times.map((time) => Math.abs(x(time) - event.clientX + plot.getBoundingClientRect().left));
    point(gaps.indexOf(Math.min(...gaps)));
  });
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) point(current + step);
  });
  for (const leaving of ["pointerleave", "blur"]) plot.addEventListener(leaving, () => point());
  const observer = new ResizeObserver(() => (plot.isConnected ? draw() : observer.disconnect()));
  observer.observe(plot);
  point();
  return h("figure", plot, legend);
}

const clockDigits = (seconds) => (seconds > 86400 ? [5, 16] : seconds > 900 ? [11, 16] : [11, 19]);

/** Round numbers that cover a range. */
function ticksOf(low, high) {
  const rough = (high - low || 1) / 4;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, at) => (first + at) * step);
}
