// How far one item got in one user's funnel, and what its score is made of.

import { waterfall } from "./charts.js";
import { h } from "./dom.js";
import { ago, count, number, signed, sum, toScale } from "./format.js";
import { badge, facts, itemLink, notice, table } from "./widgets.js";

const STEPS = { filter: "Filters", recall: "Recall", coarse: "Coarse rank", fine: "Fine rank", page: "Page" };
const CHARTED = 7;

export function why({ item, stage, text, filters, ranks, sources, because, score }) {
  const origin =
    because && (because.sort === "item" ? itemLink({ item_id: because.name, title: because.title }) : because.name);
  const stop = (each) =>
    notice(
      "warn",
      each.text,
      each.time && ` That was ${ago(each.time)}.`,
      each.item && [" It is ", itemLink(each.item), "."],
    );
  return h(
    ".why",
    h("h3.row", itemLink(item), badge(stage ? "not shown" : "shown", stage ? "warn" : "good")),
    filters.length ? filters.map(stop) : notice(stage ? "warn" : "good", text),
    steps(stage, ranks),
    facts([
      [
        "Found by",
        sources.length > 0 &&
          h(
            ".row.tight",
            sources.map((name) => badge(name)),
          ),
      ],
      [{ item: "Anchor", label: "Label", group: "Group" }[because?.sort], origin],
      ["If it were ranked", score && !ranks.fine.rank && `number ${count(score.rank)}, with the score below`],
    ]),
    score && contributions(score),
  );
}

function steps(stage, ranks) {
  const stopped = stage === "display" ? "page" : stage;
  const step = ([name, title]) => {
    const { rank, of } = ranks[name] ?? {};
    const hasPassed = name === "filter" ? stage !== "filter" : rank;
    const figure = rank
      ? [h("b", `#${count(rank)}`), ` of ${count(of)}`]
      : h("b", name === stopped ? "stopped" : hasPassed ? "passed" : "–");
    return h(`li.${name === stopped ? "stopped" : hasPassed ? "passed" : ""}`, h(".note", title), h("", figure));
  };
  return h("ol.steps", Object.entries(STEPS).map(step));
}

function contributions({ usual, features, lift, boost, total }) {
  const level = toScale([usual, total]);
  const step = (label, change) => ({ label, change, text: signed(level)(change) });
  const valueOf = (each) => (each.is_id ? "an id" : each.value == null ? "missing" : number(each.value));
  const effective = features.filter((each) => each.contribution);
  const rest = effective.slice(CHARTED);
  const rows = [
    { label: "The mean candidate", total: usual, text: level(usual) },
    ...effective
      .slice(0, CHARTED)
      .map((each) =>
        step(
          [
            each.name,
            h("span.note", each.is_id || each.value == null ? ` is ${valueOf(each)}` : ` = ${valueOf(each)}`),
          ],
          each.contribution,
        ),
      ),
    rest.length > 0 && step(`${rest.length} more`, sum(rest.map((each) => each.contribution))),
    lift !== 0 && step("Not learnt yet", lift),
    boost !== 0 && step("Editor's rules", boost),
    { label: h("b", "Its score"), total, text: h("b", level(total)) },
  ];
  const all = features.map((each) => [each.name, valueOf(each), signed(number)(each.contribution)]);
  return [
    h("h3", "What each feature adds"),
    waterfall(rows.filter(Boolean)),
    h("details", h("summary", `All ${features.length} features`), table(["Feature", ">Value", ">Contribution"], all)),
  ];
}
