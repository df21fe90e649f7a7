"""The job `check`: stop a night whose day is clearly broken, before it changes any table."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from statistics import median
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.night import Night, RefusedError
from freshfeed.batch.versions import Stamp
from freshfeed.config.checks import DataCheck
from freshfeed.frames import end_of
from freshfeed.lake import DAY_SECONDS, EVENTS, PUBLISHED, QUARANTINE

WEEK = 7
LEAST_DAYS = 3  # of the week before, with events; with fewer, a weekend would look like an outage
LEAST_USUAL = 100  # a smaller count may vanish by chance

Mix = dict[str, int]  # a day's users, items, and events of each type


def check_day(night: Night) -> str:
    config, live = night.settings.data_check, night.lake.stamp(PUBLISHED)
    if reason := _why_not(night, live):
        return f"not judged, since {reason}"
    week = {day: night.counts.get(day, 0) for day in (night.day - timedelta(back) for back in range(WEEK, 0, -1))}
    week = {day: count for day, count in week.items() if day >= min(night.counts)}
    usual = usual_count(week, night.day)
    is_comparable = sum(map(bool, week.values())) >= LEAST_DAYS and usual >= config.min_events
    faults = [*(_day_faults(night, week, usual) if is_comparable else ()), *_quarantine_faults(night, live)]
    if faults:
        raise RefusedError(f"The data check stopped {night.day}: {'; '.join(faults)}.", live)
    found = f"{night.counts.get(night.day, 0):,} events"
    return (
        f"{found}, and a usual day has {usual:,.0f}"
        if is_comparable
        else f"{found}, with too few earlier ones to compare"
    )


def usual_count(week: dict[date, int], day: date) -> float:
    """The median, or the same weekday's if that is lower. So a lasting change is usual after four days."""
    typical = median(week.values()) if week else 0
    return min(typical, week.get(day - timedelta(WEEK)) or typical)


def volume_faults(found: int, usual: float, largest: int, config: DataCheck) -> Iterator[str]:
    if usual >= LEAST_USUAL and found < config.min_volume * usual:
        yield f"it has {found:,} events, and a usual day has {usual:,.0f} (data_check.min_volume)"
    if found > config.max_volume * largest:
        yield f"it has {found:,} events, and no day of the week before has over {largest:,} (data_check.max_volume)"


def mix_faults(found: Mix, earlier: list[Mix], scale: float, config: DataCheck) -> Iterator[str]:
    """`scale` is the day's volume over the usual one. A count must be odd both by itself and for that volume."""
    for name, count in found.items():
        counts = [each[name] for each in earlier]
        if (usual := median(counts)) < LEAST_USUAL:
            continue
        if count < config.min_mix * usual * min(scale, 1):
            yield f"it has {count:,} {name}, and a usual day has {usual:,.0f} (data_check.min_mix)"
        elif count > config.max_volume * max(counts) * max(scale, 1):
            yield f"it has {count:,} {name}, and a usual day has {usual:,.0f} (data_check.max_volume)"


def intake(night: Night, live: Stamp) -> dict[str, Any]:
    """The events that were ever stored and rejected, and the rejected `share` of the `new` ones since the live version.

    The quarantine has no times, so each version keeps these for the next check.
    """
    version, before = night.view.tables[QUARANTINE.name], live.get("intake", {})
    stored = sum(night.counts.values()) + night.later_events
    rejected = _rejected(night, version).count() if version >= 0 else 0
    more = max(rejected - before.get("rejected", 0), 0)  # an erasure lowers both totals
    new = more + max(stored - before.get("stored", 0), night.counts.get(night.day, 0) if more else 0)
    share = more / new if new >= night.settings.data_check.min_events else before.get("share", 0)
    return {"stored": stored, "rejected": rejected, "new": new, "share": share, "version": version}


def _why_not(night: Night, live: Stamp) -> str | None:
    if not night.settings.data_check.enabled:
        return "data_check.enabled is off"
    if not live:
        return "there is no live version to protect"
    if night.exclusion_ids != live.get("exclusions", []):
        return "the exclusions have changed"
    # A day that was published before its end is judged once it is whole.
    has_ended_since = live.get("at", night.view.at) < end_of(night.day) <= night.view.at
    if night.day.isoformat() <= live["day"] and not has_ended_since:
        return f"{live['day']} is already published"
    return None


def _day_faults(night: Night, week: dict[date, int], usual: float) -> Iterator[str]:
    config, found = night.settings.data_check, night.counts.get(night.day, 0)
    if not found:
        yield from volume_faults(0, usual, max(week.values()), config)
        return
    days = [day for day, count in week.items() if count]
    days = [days[0], days[len(days) // 2], days[-1]]  # three are enough for a median, and each is a scan
    second, until = F.pmod(F.unix_seconds("time"), F.lit(DAY_SECONDS)), DAY_SECONDS
    if not night.is_day_given or night.day >= datetime.now(UTC).date():
        # The log may end in the middle of this day, so it is held against the same hours of the others. Those end
        # with its median event, since an export trails off in late events for hours.
        [(until,)] = night.events.where(F.col("day") == night.day).agg(F.percentile_approx(second, 0.5)).collect()
    measures = {"users": F.approx_count_distinct("user_id"), "items": F.approx_count_distinct("item_id")}
    measures |= {
        f"events of the type {name}": F.count_if(F.col("type") == name) for name in night.settings.feedback.weights
    }
    rows = night.events.where(F.col("day").isin([*days, night.day]) & (second <= until)).groupBy("day")
    by_day = {day: counts for day, *counts in rows.agg(F.count("*"), *measures.values()).collect()}
    counted = [by_day.get(day, [0] * (1 + len(measures))) for day in (night.day, *days)]
    own, *earlier = (dict(zip(measures, counts[1:], strict=True)) for counts in counted)
    usual *= sum(counts[0] for counts in counted[1:]) / sum(week[day] for day in days)
    early = counted[0][0]
    scale = early / max(median(counts[0] for counts in counted[1:]), 1)
    hours = f"by {until // 3600:02}:{until // 60 % 60:02} UTC " if until < DAY_SECONDS else ""
    yield from volume_faults(found, 0, max(week.values()), config)  # a flood, in all its hours
    for fault in (*volume_faults(early, usual, found, config), *mix_faults(own, earlier, scale, config)):
        yield hours + fault


def _quarantine_faults(night: Night, live: Stamp) -> Iterator[str]:
    if not (before := live.get("intake")) or night.view.tables[QUARANTINE.name] == before["version"]:
        return
    now = intake(night, live)
    if now["share"] - before["share"] > night.settings.data_check.max_quarantined:
        reasons = _reasons(night, now["version"])
        with suppress(PySparkException, Py4JError):  # that version may be vacuumed
            reasons = reasons - _reasons(night, before["version"]) or reasons
        yield (
            f"{now['share']:.0%} of the {now['new']:,} events since the last publish are in quarantine, up from "
            f"{before['share']:.0%}, most often since {reasons.most_common(1)[0][0]!r} (data_check.max_quarantined)"
        )


def _rejected(night: Night, version: int) -> DataFrame:
    return night.lake.read(QUARANTINE, version).where(F.col("kind") == EVENTS.name)


def _reasons(night: Night, version: int) -> Counter[str]:
    counts = _rejected(night, version).groupBy("reason").count().sort(F.desc("count"), "reason").limit(100)
    return Counter({row.reason: row["count"] for row in counts.collect()})
