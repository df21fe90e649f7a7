// Numbers and times as text. What is not known is a dash, never 0.

const UNKNOWN = "–";
const known =
  (format) =>
  (value, ...more) =>
    Number.isFinite(value) ? format(value, ...more) : UNKNOWN;
const minus = (text) => text.replace("-", "−");

export const count = known((value) => Math.round(value).toLocaleString("en"));
export const number = known((value) => {
  if (Math.abs(value) >= 1000) return minus(count(value));
  if (value && Math.abs(value) < 1e-4) return minus(value.toExponential(1).replace("e-", "e−"));
  return minus(value.toLocaleString("en", { maximumSignificantDigits: 3 }));
});
export const percent = known((share) => `${number(100 * share)}%`);
export const milliseconds = known((value) => `${number(value)} ms`);
export const signed = (format) => (value) => (value > 0 ? "+" : "") + format(value);
export const fixed = (digits) => known((value) => minus(value.toFixed(digits)));
/** A format with as many decimals for each value as give the largest three digits, and three at the least. */
export const toScale = (values) => fixed(Math.max(2 - Math.floor(Math.log10(Math.max(...values, 1e-9))), 3));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const span = known((seconds) => {
  for (const [unit, size] of Object.entries({ days: 86400, h: 3600, min: 60 })) {
    if (seconds >= 2 * size) return `${count(seconds / size)} ${unit}`;
  }
  return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.round(seconds)} s`;
});
export const ago = known((time) => {
  const seconds = Date.now() / 1000 - time;
  return seconds < 2 ? "just now" : `${span(Math.round(seconds))} ago`;
});
export const instant = known((time) => `${new Date(1000 * time).toISOString().slice(0, 16).replace("T", " ")} UTC`);
export const secondsOf = (text) => Date.parse(text) / 1000;

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
