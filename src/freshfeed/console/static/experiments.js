// Experiments: each metric per arm with its interval, the lift over the control, and the sample-ratio check.

import { get } from "./api.js";
import { bars, intervals } from "./charts.js";
import { h, link } from "./dom.js";
import { ago, count, instant, number, percent, plural, signed, sum } from "./format.js";
import { badge, card, empty, facts, notice } from "./widgets.js";

const LEFT_OUT = { forced: "named their arm", ambiguous: "were in two arms", inactive: "had no event" };

export async function experiments({ name }) {
  const { metrics, experiments } = await get("console/experiments");
  if (!experiments.length) {
    return h(
      ".card",
      empty(
        "There is no experiment",
        "Declare one under experiments in the config, or import another system's assignments.",
      ),
    );
  }
  const chosen = name ? experiments.find((each) => each.name === name) : experiments[0];
  const tab = (each) =>
    h(
      "a.clip",
      { href: link("experiments", { name: each.name }), "aria-current": each === chosen && "true" },
      each.name,
    );
  return [
    h(".tabs", experiments.map(tab)),
    chosen ? described(chosen, metrics) : h(".card", empty("There is no such experiment", "Pick one above.")),
  ];
}

function described({ name, config, report }, metrics) {
  if (!report?.arms.some((arm) => arm.users)) {
    const how = report
      ? `The report from ${ago(report.time)} found no user in any arm.`
      : `The stream makes one by itself, and freshfeed experiment ${name} at once.`;
    return [
      report?.warnings.map((text) => notice("warn", text)),
      h(".grid.two", h(".card", empty("No result yet", how)), design(config)),
    ];
  }
  const measured = Object.entries(metrics).filter(([key]) =>
    report.arms.some((arm) => arm.metrics[key]?.value != null),
  );
  const missing = Object.keys(metrics)
    .filter((key) => !measured.some(([other]) => other === key))
    .map((key) => metrics[key].title);
  return [
    report.warnings.map((text) => notice(report.sample_ratio.mismatch ? "bad" : "warn", text)),
    h(".grid.two", sampleRatio(report), design(config, report)),
    h(
      ".grid.two",
      measured.map(([key, metric]) => result(report, key, metric)),
    ),
    missing.length > 0 && h("p.note", `No data yet: ${missing.join(", ")}.`),
    report.notes.map((text) => h("p.note", text)),
  ];
}

function sampleRatio({ arms, sample_ratio: { p_value, mismatch, assumed_equal }, crossed, left_out }) {
  const planned = sum(arms.filter((arm) => arm.expected_share != null).map((arm) => arm.users));
  const rows = arms.map((arm) => ({
    label: [arm.name, arm.imported && h("span.note", " imported")],
    value: arm.users,
    tick: arm.expected_share == null ? null : arm.expected_share * planned,
    tone: mismatch ? "bad" : "",
  }));
  const verdict =
    p_value == null ? badge("not checked") : badge(mismatch ? "mismatch" : "as planned", mismatch ? "bad" : "good");
  const leftOut = Object.entries(left_out)
    .filter(([, users]) => users)
    .map(([key, users]) => `${count(users)} ${LEFT_OUT[key] ?? key}`);
  return card(
    "Users per arm",
    "A tick is the planned share",
    bars(rows, count),
    facts([
      [
        "Sample ratio",
        [
          verdict,
          p_value != null &&
            h("span.note", ` p = ${number(p_value)}${assumed_equal ? ", if the shares are equal" : ""}`),
        ],
      ],
      ["Crossed over", crossed > 0 && `${plural(crossed, "user")}, who count in their first arm`],
      ["Left out", leftOut.join("; ")],
    ]),
  );
}

function design(config, report) {
  const arm = ([name, { share, feed }]) => {
    const summary = h("summary", `changes ${Object.keys(feed).join(", ")}`);
    const changes = Object.keys(feed).length
      ? h("details", summary, h("code", JSON.stringify(feed, null, " ")))
      : "the usual feed";
    return [`${name}, ${percent(share)}`, changes];
  };
  return card(
    "Design",
    report && `Reported ${ago(report.time)}`,
    facts([
      ...Object.entries(config?.arms ?? {}).map(arm),
      ["Control", report?.control],
      ["Scenes", config ? (config.scenes?.join(", ") ?? "all") : "not in this server's config"],
      [
        "Period",
        report?.end && `${report.start ? instant(report.start) : "the log's start"} to ${instant(report.end)}`,
      ],
    ]),
  );
}

function result({ arms, control, confidence }, key, { title, is_percentage }) {
  const format = is_percentage ? percent : number;
  const written = ({ value, low, high }, format) => [
    h("b", format(value)),
    h(".note", low != null && `${format(low)} to ${format(high)}`),
  ];
  const results = arms.map((arm) => ({ label: arm.name, ...arm.metrics[key] }));
  const levels = results.map((each) => ({
    ...each,
    tone: each.label === control ? "muted" : "info",
    text: written(each, format),
  }));
  const compared = results.filter((each) => each.difference?.value != null);
  // A control at 0 has no lift.
  const [kind, change] = compared.every((each) => each.lift?.value != null)
    ? ["lift", percent]
    : ["difference", format];
  const toneOf = (each) => (!each.significant ? "muted" : each.difference.value > 0 ? "good" : "bad");
  const lifts = compared.map((each) => ({
    label: each.label,
    ...each[kind],
    tone: toneOf(each),
    text: written(each[kind], signed(change)),
  }));
  const verdict = (each) => {
    const text = { muted: "no clear difference", good: "higher", bad: "lower" }[toneOf(each)];
    return badge(
      `${each.label}: ${text}${each.p_value == null ? "" : `, p ${each.p_value < 0.001 ? "< 0.001" : `= ${number(each.p_value)}`}`}`,
      toneOf(each),
    );
  };
  return card(
    title,
    `${percent(confidence)} intervals; the line is 0`,
    intervals(levels),
    compared.length > 0 && [
      h("h3", `The ${kind} against ${control}`),
      intervals(lifts),
      h(".row.tight", compared.map(verdict)),
    ],
  );
}
