"""The simulated audience: a seeded model with no I/O. It sees the ids on a page, not how they were chosen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random
from typing import Any

from freshfeed.demo.catalogue import DAY, Catalogue, Video
from freshfeed.demo.topics import TOPICS

Event = dict[str, Any]
# The chance of a click on a video of perfect appeal that a viewer has noticed.
FAVOURITE_SUBJECT, OWN_TOPIC, OTHER_TOPIC = 0.95, 0.45, 0.08
NOVELTY = 1.3  # the factor on that chance in a video's first day
POSITION_POWER = 0.6  # a place is noticed with a chance of 1 / position^this
# After a click: each is this times how much the viewer enjoyed the video, from 0 to 1.
LIKE_CHANCE, PURCHASE_CHANCE = 0.3, 0.1
NEWCOMER_SHARE = 0.15  # of the viewers, who have no history
HISTORY_DAYS, _HISTORY_VISITS, _BROWSED = 4, 4, 12


@dataclass
class Viewer:
    user_id: str
    topics: list[str]
    subjects: set[str]  # their favourites within those
    activity: float
    is_newcomer: bool
    watched: set[str] = field(default_factory=set)  # originals

    def interest_in(self, video: Video) -> float:
        if video.topic not in self.topics:
            return OTHER_TOPIC
        return FAVOURITE_SUBJECT if video.subject in self.subjects else OWN_TOPIC


class Audience:
    def __init__(self, now: float, viewers: int = 2500, videos: int = 1500, seed: int = 0) -> None:
        self._start, self._random = now, Random(seed)
        self.catalogue = Catalogue(videos, now, self._random)
        self.viewers = [self._viewer(number) for number in range(1, viewers + 1)]
        self._activity = list(accumulate(viewer.activity for viewer in self.viewers))

    def next_viewer(self) -> Viewer:
        return self._random.choices(self.viewers, cum_weights=self._activity)[0]

    def react(self, viewer: Viewer, page: Sequence[str], now: float) -> list[Event]:
        """An impression of each item, and what the viewer then does."""
        events = []
        for position, item_id in enumerate(page, 1):
            place = {"user_id": viewer.user_id, "item_id": item_id, "position": position}
            events.append(place | {"type": "impression", "time": now})
            # A visitor may have posted items of their own, which mean nothing to the audience.
            if (video := self.catalogue.videos.get(item_id)) and self._random.random() < position**-POSITION_POWER:
                events += [place | action for action in self._consider(viewer, video, now)]
        return events

    def history(self) -> Iterator[Event]:
        """The whole days before the start, when viewers browsed by topic and the site logged no impressions."""
        random, midnight = self._random, self._start - self._start % DAY
        shelves = {
            topic.name: [each for each in self.catalogue.videos.values() if each.topic == topic.name]
            for topic in TOPICS
        }
        for viewer in self.viewers:
            for _ in range(0 if viewer.is_newcomer else round(_HISTORY_VISITS * viewer.activity)):
                when = int(midnight - random.uniform(60, HISTORY_DAYS * DAY))
                shelf = shelves[random.choice(viewer.topics if random.random() < 0.8 else list(shelves))]
                for video in random.sample(shelf, min(_BROWSED, len(shelf))):
                    for action in self._consider(viewer, video, when) if video.published <= when else ():
                        yield {"user_id": viewer.user_id, "item_id": video.item_id} | action

    def _viewer(self, number: int) -> Viewer:
        random = self._random
        topics = random.sample(TOPICS, 2)
        subjects = {subject for topic in topics for subject in random.sample(topic.subjects, 4)}
        activity, is_newcomer = random.lognormvariate(0, 0.5), random.random() < NEWCOMER_SHARE
        return Viewer(f"sim-{number}", [topic.name for topic in topics], subjects, activity, is_newcomer)

    def _consider(self, viewer: Viewer, video: Video, now: float) -> list[Event]:
        """Nobody wants the same video again, under whatever id. A watch takes no time."""
        random, interest = self._random, viewer.interest_in(video)
        chance = interest * video.appeal * (NOVELTY if now - video.published < DAY else 1)
        if video.original in viewer.watched or random.random() >= chance:
            return []
        viewer.watched.add(video.original)
        enjoyment = random.betavariate(1 + 2 * interest + 2 * video.appeal, 2)
        actions: list[Event] = [{"type": "click"}, {"type": "watch", "watch_seconds": round(enjoyment * video.seconds)}]
        if random.random() < LIKE_CHANCE * enjoyment:
            actions.append({"type": "like"})
        if random.random() < PURCHASE_CHANCE * enjoyment:
            actions.append({"type": "purchase", "value": random.choice([2, 5, 10])})
        return [action | {"time": now + order / 1000} for order, action in enumerate(actions, 1)]
