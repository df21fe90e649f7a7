"""Giving each built list its models, and saying what they rest on."""

import numpy as np

from freshfeed.builder.attractiveness import Clicks, fit_attractiveness
from freshfeed.builder.build import Builder, Candidates, Models
from freshfeed.builder.features import Pairs
from freshfeed.builder.relevance import calibrate, fit_relevance, weakly_labelled
from freshfeed.config.lists import Building
from freshfeed.live.hashing import Records


def teach(
    builder: Builder, name: str, sample: Candidates, labelled: tuple[Pairs, Records], clicks: Clicks, config: Building
) -> str:
    """`sample` has the candidates of some anchors. Returns a line for the night's log."""
    builder.models[name], own, said = Models(), builder.library.lists[name], []
    pairs, labels = labelled
    if has_labels := _has_both(labels, config.min_labels):
        scores, found = fit_relevance(builder, name, pairs, labels)
        kind = "a model" if builder.models[name].relevance else "the cosine"
        aucs = f"AUC {found['relevance_auc']:.3f} for the model, {found['cosine_auc']:.3f} for the cosine"
        said.append(f"relevance is {kind}, by {len(labels):,} labelled pairs ({aucs})")
    elif own.relevant_share or own.ranker == "relevance":
        lack = f"with only {len(labels):,} labelled pairs" if len(labels) else "with no labelled pairs"
        said.append(f"{lack}, relevance is the cosine, and a weak signal sets its threshold: a shared category or tag")
        pairs, labels = weakly_labelled(sample.pairs)
        scores = np.nan_to_num(builder.relevance(name, pairs))
    if own.ranker == "attractiveness":
        found = fit_attractiveness(builder, name, clicks) if _has_both(clicks.labels, config.min_positives) else {}
        if found:
            verdict = "ranks" if builder.models[name].attractiveness else "failed the gate"
            aucs = f"AUC {found['attractiveness_auc']:.3f} against {found['relevance_order_auc']:.3f} for relevance"
            said.append(f"attractiveness {verdict}, by {found['shown']:,} shown items ({aucs})")
        else:
            said.append(f"attractiveness has too few served items to learn from ({clicks.labels.sum():,} positives)")
    if own.relevant_share and _has_both(labels, config.min_labels) and len(sample.owners):
        share, is_sure = calibrate(builder, name, sample, scores, labels, is_weak=not has_labels)
        missed = f", below the {own.relevant_share:.0%} asked for"
        missed = "" if is_sure else missed if share < own.relevant_share else ", but too few pairs say so to be sure"
        if np.isfinite(share):
            said.append(f"about {share:.0%} of its output is relevant{'' if has_labels else ' by that signal'}{missed}")
    return "; ".join(said) or "ranked by its sources"


def _has_both(labels: Records, least: int) -> bool:
    return bool(np.bincount(labels, minlength=2).min() >= least)
