"""Random pages and events, and the samples that a plain reading of the rules makes of them."""

import base64
import random
from collections import defaultdict

import numpy as np
import xxhash

HOUR = 3600
DURATIONS = {f"i{number}": 16.0 * number for number in range(1, 6)}  # the other items have none
OBJECTIVES = {"click": {"negatives": 0.6}, "conversion": {"window_minutes": 120}, "rated": {"events": ["rating"]}}
CONFIG = {"objectives": OBJECTIVES, "feedback": {"min_rating": 4}}
COLUMNS = 3


def traffic(start, seed, count=300):
    """Over six hours. The scene `mute` sends no impressions, and `new` only from the third hour."""
    rng, pages, events = random.Random(seed), [], []
    for number in range(count):
        time, user = start + 60 * rng.randrange(360), rng.choice([None, *"abcdefgh"])
        scene = rng.choice(["home", "home", "mute", "new"])
        items = rng.sample([f"i{each}" for each in range(12)], 4)
        pages.append({"request_id": f"r{number}", "time": time, "user_id": user, "scene": scene, "items": items})
        reports = scene == "home" or (scene == "new" and time > start + 2 * HOUR)
        for item in items:
            shown = time + rng.choice([0, 0, 5, 600, 1800, 1801, -20, -1900])
            kinds = ["impression"] * (reports and rng.random() < 0.7)
            kinds += rng.choices(
                ["click", "watch", "watch", "purchase", "rating", "dislike", "like"], k=rng.randrange(4)
            )
            for kind in kinds:
                delay = 0 if kind == "impression" else rng.choice([-3, 0, 10, 900, 1800, 1801, 2 * HOUR, 3 * HOUR])
                is_named = rng.random() < 0.7 or (kind == "impression" and (shown != time or not user))
                events.append(
                    {
                        "event_id": f"e{len(events)}",
                        "request_id": f"r{number}" if is_named else None,
                        "user_id": user or "device",
                        "item_id": item,
                        "type": kind,
                        "time": shown + delay,
                        "value": float(rng.randint(1, 5)),
                        "watch_seconds": rng.choice([1.0, 5.0, 15.0, 40.0]) if kind == "watch" else None,
                    }
                )
    rng.shuffle(events)
    return pages, events


def matrix_of(page):
    """Any bits at all, and in the first column a NaN with a payload."""
    bits = np.random.default_rng(int(page["request_id"][1:])).integers(2**32, size=(len(page["items"]), COLUMNS))
    bits[:, 0] = 0x7FA00001
    return bits.astype("<u4")


def features_message(page):
    """Its items are in another order than the page's."""
    values = base64.b64encode(matrix_of(page)[::-1].tobytes()).decode()
    same = {name: page[name] for name in ("request_id", "time", "user_id")}
    return same | {"layout": "L", "item_ids": page["items"][::-1], "values": values}


def expected_samples(pages, events, settings):
    """By request, item and window: time, closed, shown, clicked, watched, converted, amount and the objectives."""
    late, by_id, trails = (
        settings.samples.late_minutes * 60,
        {page["request_id"]: page for page in pages},
        defaultdict(list),
    )
    for event in events:
        earlier = [
            (page["time"], page["request_id"])
            for page in pages
            if page["user_id"] == event["user_id"]
            and event["item_id"] in page["items"]
            and page["time"] <= event["time"]
        ]
        page = by_id.get(event["request_id"] or max(earlier, default=(0, None))[1])
        if page and event["time"] >= page["time"] - late:
            trails[page["request_id"], event["item_id"]].append(event)
    impressions = defaultdict(list)
    for (request, _), trail in trails.items():
        impressions[by_id[request]["scene"]] += [each["time"] for each in trail if each["type"] == "impression"]

    samples = {}
    for minutes in {each.window_minutes for each in settings.objectives.values()}:
        for page, item in ((each, item) for each in pages for item in each["items"]):
            trail, served = trails[page["request_id"], item], page["time"]
            if not any(time <= served + minutes * 60 for time in impressions[page["scene"]]):
                start = served
            elif trail and (first := min(each["time"] for each in trail)) <= served + late:
                start = max(first, served)
            else:
                continue
            inside = defaultdict(list)
            for each in trail:
                if each["time"] <= start + minutes * 60:
                    inside[each["type"]].append(each)
            watched = max((each["watch_seconds"] for each in inside["watch"]), default=0)
            labels, draw = _labels(inside, watched, DURATIONS.get(item, 60)), _draw(page["request_id"], item)
            kept = {
                name: (labels[name], float(np.float32(each.negatives)))
                for name, each in settings.objectives.items()
                if each.window_minutes == minutes and (labels[name] or draw < each.negatives)
            }
            if kept:
                samples[page["request_id"], item, minutes] = (
                    *(start, start + minutes * 60, bool(inside["impression"]), labels["click"], watched),
                    *(labels["conversion"], sum(each["value"] for each in inside["purchase"]), kept),
                )
    return samples


def _labels(inside, watched, duration):
    good = [each for each in inside["rating"] if each["value"] >= 4]
    noes = [each["time"] for each in inside["dislike"] + inside["rating"] if each not in good]
    is_cancelled = noes and not any(each["time"] > max(noes) for each in good + inside["like"])
    is_liked = good or inside["like"] or inside["click"] or inside["purchase"] or watched >= min(30, duration / 10)
    return {
        "click": bool(inside["click"]),
        "positive": bool(is_liked and not is_cancelled),
        "long_watch": watched >= 30 or watched / duration >= 0.9,
        "conversion": bool(inside["purchase"]),
        "rated": bool(good),
    }


def _draw(request, item):
    return xxhash.xxh64_intdigest(item.encode(), xxhash.xxh64_intdigest(request.encode(), 42)) % 2**32 / 2**32
