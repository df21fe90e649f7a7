"""The list builder on a generated catalogue with planted topics and re-uploads: quality, search and speed."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa

from freshfeed.builder.attractiveness import Clicks
from freshfeed.builder.build import Builder, Models
from freshfeed.builder.content import Encoder
from freshfeed.builder.copies import join_families
from freshfeed.builder.facts import CONTENT, Described, places_within
from freshfeed.builder.features import Pairs
from freshfeed.builder.library import Library
from freshfeed.builder.refresh import Refresher
from freshfeed.builder.teaching import teach
from freshfeed.config import Settings, load_settings
from freshfeed.incremental.counters import COUNTER
from freshfeed.incremental.tables import COUNTS, Write
from freshfeed.lists.clicks import no_clicks
from freshfeed.services.redis_server import PrivateRedis, open_store
from freshfeed.state.built_lists import put_refreshed, read_lists
from freshfeed.synthetic import Catalogue, planted_catalogue

NOW, TOP, LABELS, SHOWN = time.time(), 10, 1000, 10_000


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def noticed(places: np.ndarray) -> np.ndarray:
    return (places + 1.0) ** -0.3


def build(world: Catalogue, settings: Settings) -> Builder:
    """Every item has been shown 0 to 200 times before, and a fiftieth is new."""
    random, count, start = np.random.default_rng(1), len(world.records), time.perf_counter()
    shown = random.integers(200, size=count)
    known = zip(
        world.records, shown, random.binomial(shown, 0.3 * world.appeal), random.uniform(0, 150, count), strict=True
    )
    records = [each | {"impressions": n, "fans": fans, "born": NOW - 86_400 * days} for each, n, fans, days in known]
    items = Described(pa.Table.from_pylist(records, CONTENT))
    encoder = Encoder.fit(items, {})
    library = Library.of(
        items, {name: each for name, each in settings.lists.items() if each.is_built}, encoder, encoder.encode(items)
    )
    library.fit_layouts(settings.building.recall)
    join_families(library, np.arange(count), {})
    row("Vectors, indexes and copies", f"{time.perf_counter() - start:.1f} s")
    family, is_copy = library.arrays["family"], world.originals != np.arange(count)
    found, wrong = (
        (family == family[world.originals])[is_copy].mean(),
        (world.originals[family] != world.originals).sum(),
    )
    row("Re-uploads found; items taken for a copy of another", f"{found:.2%}; {wrong}")
    rows = np.arange(count)
    for name, exact in encoder.encode(items).items():
        faiss.normalize_L2(exact := np.ascontiguousarray(exact, np.float32))
        queries = random.choice(rows, 1000)
        best = faiss.knn(exact[queries], exact, 100, faiss.METRIC_INNER_PRODUCT)[1]
        ours = library.index(name, "content", NOW).search(library.vectors(name, queries), 100)[1]
        recall = np.mean([np.isin(*each).mean() for each in zip(best, ours, strict=True)])
        layout = library.layouts[name]
        how = f"{layout.probes} of {len(layout.centres)} cells" if layout.probes else "all items"
        row(f"Of the exact top 100 by `{name}`, searching {how}", f"{recall:.1%}")
    return Builder(library, {}, dict.fromkeys(library.lists, Models()))


def quality(builder: Builder, world: Catalogue, settings: Settings) -> None:
    """Labels and clicks come from some anchors, and the figures from others."""
    random, library = np.random.default_rng(2), builder.library
    taught, held_out = np.split(random.permutation(len(library))[: SHOWN + 2000], [SHOWN])

    def listed(anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        lists = builder.build("content", anchors, None, NOW)
        places = places_within(lists.per_entry(np.arange(len(anchors))))
        return lists.per_entry(anchors), lists.columns.astype(np.int64), places

    def report(title: str, labels: int, clicks: Clicks) -> None:
        for name in library.lists:
            sample = builder.candidates(name, taught[:500], None, NOW)
            pairs = drawn.take(np.arange(labels))
            answers = world.topics[pairs.anchors] == world.topics[pairs.others]
            print(name, teach(builder, name, sample, (pairs, answers), clicks, settings.building), file=sys.stderr)
        anchors, items, places = listed(held_out)
        relevant, first = (world.topics[anchors] == world.topics[items]).mean(), places < TOP
        clicked = (world.click_chances(anchors, items) * noticed(places))[first].sum() / len(held_out)
        row(
            title,
            f"{relevant:.1%} relevant, {len(items) / len(held_out):.1f} items, {clicked:.3f} clicks on the first {TOP}",
        )

    candidates = builder.candidates("content", taught[:2000], None, NOW).pairs
    drawn = candidates.take(random.permutation(len(candidates))[:LABELS])
    row(
        "Candidates that are relevant",
        f"{(world.topics[candidates.anchors] == world.topics[candidates.others]).mean():.1%}",
    )
    report("No labels", 0, no_clicks(library))
    report(f"{LABELS:,} labels, ranked by relevance", LABELS, no_clicks(library))
    anchors, items, places = listed(taught)
    order = random.permutation(np.flatnonzero(places < TOP))
    depth = np.log1p(places, dtype=np.float32)
    clicked = random.random(len(items)) < world.click_chances(anchors, items) * noticed(places)
    clicks = Clicks(
        Pairs(library, anchors, items, NOW).take(order), clicked[order], np.column_stack([depth, 0 * depth])[order]
    )
    report(f"And {len(order):,} shown items, ranked by attractiveness", LABELS, clicks)


def speed(builder: Builder, world: Catalogue, settings: Settings) -> None:
    """From an anchor's new counts to both of its lists in Redis, and announced to the servers."""
    assert all(builder.models["content"][::2]), "both models must be at work"
    refresher, store, counters = Refresher(builder, settings), open_store(settings), np.zeros(10_000, COUNTER)
    lookup = partial(read_lists, store, "version", None, [])
    counters["item"] = np.random.default_rng(3).permutation(builder.library.facts["hash"])[: len(counters)]
    refresher.count([Write(COUNTS, counters["item"], [counters.tobytes()])], NOW)
    start, done = time.perf_counter(), 0
    while writes := refresher.cycle(lookup, NOW, seconds=1):
        put_refreshed(store, "version", "0a", writes)
        done += len(writes[0].keys)
    row("Near-line refresh with both models", f"{done / (time.perf_counter() - start):,.0f} anchors a second")
    times = []
    for at in range(20):
        start = time.perf_counter()
        refresher.add([world.records[at] | {"item_id": f"new{at}", "title": "new", "updated_at": NOW}], NOW)
        put_refreshed(store, "version", "0a", refresher.cycle(lookup, NOW, seconds=1))
        times.append(time.perf_counter() - start)
    row("A new item, to its own and its neighbours' lists", f"{1000 * np.median(times):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--clarity", type=float, default=0.5, help="the share of words that tell a topic")
    parser.add_argument("--seed", type=int, default=2)
    items = (given := parser.parse_args()).items
    world = planted_catalogue(
        items=items * 19 // 20, topics=items // 40, reuploads=items // 20, clarity=given.clarity, seed=given.seed
    )
    with tempfile.TemporaryDirectory() as home:
        settings = load_settings(home=home)
        try:
            builder = build(world, settings)
            quality(builder, world, settings)
            speed(builder, world, settings)
        finally:
            PrivateRedis(Path(home)).stop()


if __name__ == "__main__":
    main()
