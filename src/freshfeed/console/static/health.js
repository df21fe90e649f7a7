// Health: alerts, lag, throughput, latency, and how old the lists are.

import { get } from "./api.js";
import { bars, lines } from "./charts.js";
import { h } from "./dom.js";
import { ago, count, fixed, milliseconds, number, percent, plural, span } from "./format.js";
import { badge, card, empty, facts, notice, stat, table } from "./widgets.js";

const STAGES = ["user", "profile", "lists", "recall", "coarse", "features", "fine", "display", "commit"];
const PARTS = { up: "Supervisor", redis: "Redis", kafka: "Kafka", api: "API", stream: "Stream" };
const TONES = { well: "good", waiting: "warn", failing: "bad" };
const KEPT_LAGS = 720;
const lags = [];

export async function health() {
  const [status, traffic] = await Promise.all([get("console/status"), get("console/traffic")]);
  lags.push({ time: Date.now() / 1000, ...status.lag });
  lags.splice(0, lags.length - KEPT_LAGS);
  return [
    verdict(status),
    h(".stats", trafficStats(traffic), lagStats(status)),
    h(".grid.two", throughput(traffic), latency(traffic), stages(traffic), lag(status), ages(status), parts(status)),
    status.rejected?.length > 0 && rejected(status.rejected),
  ];
}

function verdict({ healthy, problems, alerts }) {
  if (healthy) return notice("good", "All parts are well, and no alert is open.");
  const others = problems.filter((text) => text !== "An alert is open." && !alerts.some((each) => each.text === text));
  return [
    alerts.map((each) =>
      notice("bad", h("strong", "Alert "), each.text, h("span.note", ` Opened ${ago(each.since)}.`)),
    ),
    others.map((text) => notice("warn", text)),
  ];
}

function trafficStats(traffic) {
  const { pages, events, errors, degraded, seconds, feed } = traffic ?? {};
  const period = traffic ? `over ${span(seconds)}` : "not measured yet";
  return [
    stat("Pages a second", number(pages / seconds), period),
    stat("Events a second", number(events / seconds), period),
    stat("Median page", milliseconds(feed?.p50), `99%: ${milliseconds(feed?.p99)}`),
    stat(
      "Degraded pages",
      percent(degraded / pages),
      traffic ? plural(errors, "failed request") : period,
      degraded || errors ? "bad" : "",
    ),
  ];
}

function lagStats({ lag, published }) {
  return [
    stat("Live lag", span(lag.live?.seconds), lag.live ? `${plural(lag.live.records, "record")} to read` : "no stream"),
    stat("Nightly lists' age", span(published?.age_seconds), published ? `of ${published.day}` : "none published"),
  ];
}

function over(title, traffic, names, options) {
  if (!traffic) return empty("Nothing measured yet", "The first figures come some seconds after the server starts.");
  const series = Object.entries(names).map(([key, name]) => ({
    name,
    values: traffic.points.map((each) => each[key]),
  }));
  return lines(
    title,
    traffic.points.map((each) => each.time),
    series,
    options,
  );
}

function throughput(traffic) {
  const names = { pages: "Pages", events: "Events", errors: "Failures" };
  return card("Throughput", "A second, on this host", over("Throughput", traffic, names, { least: 1 }));
}

function latency(traffic) {
  const names = { p50: "Median", p99: "99%" };
  return card("Latency", "Of a feed page, in ms", over("Latency", traffic, names, { format: milliseconds, least: 1 }));
}

function stages(traffic) {
  const rows = STAGES.filter((name) => traffic?.stages[name]).map((label) => {
    const { mean, p99 } = traffic.stages[label];
    return { label, value: mean, text: [`${fixed(2)(mean)} ms`, h("span.note.second", `${fixed(2)(p99)} ms`)] };
  });
  const skipped = Object.entries(traffic?.skipped ?? {}).map(([name, times]) => `${name} (${count(times)})`);
  return card(
    "Latency per stage",
    "The mean, then the 99th percentile",
    rows.length ? bars(rows) : empty("No pages lately", "Stages are timed on each page of /v1/feed."),
    skipped.length > 0 && notice("warn", `Pages went without these sources: ${skipped.join(", ")}.`),
  );
}

function lag({ inputs }) {
  const series = Object.entries({ live: "Live signals", archive: "Archive" }).map(([key, name]) => ({
    name,
    values: lags.map((each) => each[key]?.seconds ?? null),
  }));
  return card(
    "Lag",
    "Seconds behind Kafka, while this page is open",
    lines(
      "Lag",
      lags.map((each) => each.time),
      series,
      { format: span, least: 1 },
    ),
    facts(Object.entries(inputs).map(([name, records]) => [`Input ${name}`, `${plural(records, "record")} to read`])),
  );
}

function ages({ published, live_lists: live, last_night: night, model }) {
  const inRedis = { false: badge("not in Redis", "bad"), null: badge("Redis is down", "warn") }[published?.in_redis];
  const sweep = live?.swept_seconds != null && `all refreshed within ${span(live.swept_seconds)}`;
  const oldest =
    live?.waiting > 0 &&
    live.oldest_waiting_seconds != null &&
    `, the oldest is ${span(live.oldest_waiting_seconds)} old`;
  const nightly = published && [`published ${span(published.age_seconds)} ago, as `, h("code", published.version), " "];
  return card(
    "List ages",
    null,
    facts([
      [
        "Nightly lists",
        published
          ? [nightly, published.held && badge("held by a rollback", "warn"), inRedis]
          : "none; run freshfeed nightly",
      ],
      ["Last night's run", night && `${night.day}: ${night.detail}`],
      ["Live lists", live ? sweep || "in their first sweep" : "none; they need the stream"],
      ["Waiting for a refresh", live && `${plural(live.waiting, "item")}${oldest || ""}`],
      ["Ranker", model && (model.version ? `model ${model.version}, promoted ${ago(model.promoted)}` : "the formula")],
    ]),
  );
}

function parts({ parts }) {
  const rows = Object.entries(parts).map(([name, { state, detail, restarts }]) => [
    PARTS[name] ?? name,
    [badge(state, TONES[state]), " ", h("span.note", detail)],
    count(restarts),
  ]);
  return card("Parts", null, table(["Part", "State", ">Restarts"], rows));
}

function rejected(reasons) {
  const rows = reasons.slice(0, 10).map((each) => [each.kind, each.reason, count(each.rows)]);
  return card(
    "Rejected records",
    "The commonest reasons in the table quarantine",
    table(["Kind", "Reason", ">Records"], rows),
  );
}
