// Models: who ranks, what the gate decided, how the online weights move, and whether the features drift.

import { get } from "./api.js";
import { bars, lines, mark, scaleOf } from "./charts.js";
import { go, h } from "./dom.js";
import { ago, count, fixed, instant, number, percent, plural, signed } from "./format.js";
import { badge, card, empty, field, notice, select, stat, table } from "./widgets.js";

const RIVALS = {
  formula: ["dot.muted", "the formula"],
  champion: ["dot.info", "the champion"],
  own: ["dot", "the new model"],
};
const ORIGINS = { served: "served pages", impressions: "replayed impressions", candidates: "replayed candidates" };
const [CHARTED, ROWS, STABLE_PSI] = [6, 12, 0.1];

export async function models(params) {
  const found = await get("console/models");
  return [
    found.held && notice("warn", "A rollback holds training. freshfeed rollback --release ends that."),
    Object.values(found.monitoring?.faults ?? {}).map((text) => notice("bad", text)),
    h(".stats", stats(found)),
    h(".grid.two-to-one", gate(found.runs), history(found.promotions)),
    weights(found.weights, params),
    h(".grid.two-to-one", drift(found.monitoring, found.max_psi), calibration(found.monitoring)),
  ];
}

function stats({ version, promoted, last_run: run, online, monitoring }) {
  return [
    stat(
      "Champion",
      version ? `Model ${version}` : "The formula",
      version ? `promoted ${ago(promoted)}` : "ranks until a model beats it",
    ),
    stat(
      "Last training",
      run ? ago(run.time) : "never",
      run ? `model ${run.version} was ${run.promoted ? "" : "not "}promoted` : "run freshfeed train",
    ),
    stat(
      "Online snapshots",
      count(online?.passed),
      online ? `passed; ${count(online.held_back)} held back` : "the stream learns them",
    ),
    stat(
      "Samples checked",
      count(monitoring?.samples),
      monitoring ? `up to ${ago(monitoring.time)}` : "the stream checks them",
    ),
  ];
}

function gate(runs) {
  const title = "Gate decisions";
  if (!runs.length)
    return card(title, null, empty("No model has been trained", "freshfeed train fits one, and so does each night."));
  const at = scaleOf(
    runs.flatMap((run) => Object.values(run.aucs ?? {})),
    0.05,
  );
  const dots = ({ aucs = {} }) =>
    Object.entries(RIVALS).map(
      ([name, [kind, text]]) => name in aucs && mark(kind, at(aucs[name]), `${text}: ${fixed(4)(aucs[name])}`),
    );
  const entry = (run) =>
    h(
      "li",
      h(
        ".row",
        h("b", `Model ${run.version}`),
        badge(run.promoted ? "promoted" : "refused", run.promoted ? "good" : "warn"),
        h("span.note", ago(run.time), run.origin && `, on ${ORIGINS[run.origin] ?? run.origin}`),
      ),
      h(".track", dots(run)),
      h("p.note", run.reason),
    );
  const legend = h(
    ".legend",
    Object.values(RIVALS).map(([kind, text]) => h("span", h(`i.key.${kind.slice(4)}`), text)),
  );
  return card(
    title,
    "AUC on later pages; further right is better",
    h("ul.runs.tall-list", { tabindex: 0 }, runs.map(entry)),
    legend,
  );
}

function history(promotions) {
  const entry = ({ version, at, night }) =>
    h(
      "li",
      h("span.grow", h("b", version ? `Model ${version}` : "The formula"), night && h("span.note", " by a night")),
      h("span.note", instant(at)),
    );
  return card(
    "History",
    "Who was champion from when",
    promotions.length
      ? h("ul.list.tall-list", { tabindex: 0 }, promotions.map(entry))
      : h("p.note", "The formula has always ranked."),
  );
}

function weights(history, params) {
  const title = "FTRL weights over time";
  if (!history) return card(title, null, notice("warn", "They are in Redis, which does not answer."));
  if (!history.length)
    return card(
      title,
      null,
      empty("No snapshot yet", "The stream records one whenever the champion's online weights change."),
    );
  const latest = history.at(-1).tilts;
  const goal = Object.hasOwn(latest, params.goal) ? params.goal : Object.keys(latest)[0];
  const all = Object.keys(latest[goal]).map((name) => ({
    name,
    values: history.map((each) => each.tilts[goal]?.[name] ?? null),
  }));
  const size = ({ values }) => Math.max(...values.map(Math.abs));
  const chosen = all.filter((each) => each.name === params.feature);
  const series = chosen.length ? chosen : all.toSorted((one, other) => size(other) - size(one)).slice(0, CHARTED);
  const turns = history
    .filter((each, at) => at && each.version !== history[at - 1].version)
    .map((each) => ({ time: each.time, text: `model ${each.version}` }));
  const choice = (name) => ({
    onchange: (event) => go("models", { ...params, [name]: event.target.value }),
  });
  return card(
    title,
    "In log odds: what a feature's highest values add over its lowest, on top of the trees",
    h(
      ".row",
      field("Objective", select(choice("goal"), Object.keys(latest), goal)),
      field(
        "Feature",
        select(
          choice("feature"),
          [["", `The ${CHARTED} largest`], ...Object.keys(latest[goal]).sort()],
          params.feature,
        ),
      ),
    ),
    lines(
      title,
      history.map((each) => each.time),
      series,
      { format: signed(number), turns },
    ),
  );
}

function drift(report, limit) {
  const title = "Feature drift";
  const features = Object.entries(report?.features ?? {});
  if (!features.length)
    return card(
      title,
      null,
      empty("Nothing has been checked", "The stream checks the features once an hour of traffic has enough samples."),
    );
  const drifting = features.filter(([, each]) => each.psi != null).sort(([, one], [, other]) => other.psi - one.psi);
  if (!drifting.length) {
    const rows = features
      .map(([label, each]) => ({ label, value: each.coverage }))
      .sort((one, other) => one.value - other.value);
    return card(
      "Feature coverage",
      "The least known. Drift takes its place once there is an earlier day to compare with",
      bars(rows.slice(0, ROWS), percent, 1),
    );
  }
  const row = ([label, { psi, usual_psi, coverage }]) => ({
    label,
    value: psi,
    tick: usual_psi,
    tone: psi > limit ? "bad" : psi > STABLE_PSI ? "warn" : "",
    text: [number(psi), h("span.note.second", `${percent(coverage)} known`)],
  });
  const note = `PSI against ${plural(report.earlier_days, "earlier day")}; a tick is the usual. Below ${STABLE_PSI} is stable`;
  return card(title, note, bars(drifting.slice(0, ROWS).map(row), number, STABLE_PSI));
}

function calibration(report) {
  const rows = Object.entries(report?.calibration ?? {}).map(([name, each]) => [
    name,
    percent(each.predicted),
    percent(each.observed),
  ]);
  return card(
    "Calibration",
    "On recent samples",
    rows.length
      ? table(["Objective", ">Predicted", ">Observed"], rows)
      : h("p.note", "It needs a champion, and samples that it has not learnt from."),
  );
}
