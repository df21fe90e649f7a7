"""The simulated site's videos: those that it starts with, new uploads and re-uploads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Any

from freshfeed.demo.topics import REUPLOAD_SUFFIXES, REUPLOADERS, TOPICS, Topic

DAY = 86_400
REUPLOAD_SHARE = 0.08
_AGE_DAYS = 60  # of the oldest video at the start
_SHORTEST, _LONGEST = 60, 900
_HALVING_SECONDS = 300  # of a video's appeal. The formula knows nothing of length, so a model has something to learn


@dataclass(frozen=True)
class Video:
    item_id: str
    original: str  # its own id, unless it is a re-upload
    title: str
    text: str
    topic: str
    subject: str
    style: str
    channel: str
    seconds: int
    published: float
    appeal: float  # from 0 to 1. Only the audience knows it

    def record(self) -> dict[str, Any]:
        """What the recommender is told."""
        return {
            "item_id": self.item_id,
            "title": self.title,
            "text": self.text,
            "categories": [self.topic],
            "tags": [self.subject.removeprefix("the "), self.style],
            "author_id": self.channel,
            "duration_seconds": self.seconds,
            "published_at": int(self.published),
        }


class Catalogue:
    def __init__(self, size: int, now: float, random: Random) -> None:
        self._random, self._ideas = random, _ideas(random)
        self._polish = {channel: random.uniform(0.7, 1) for topic in TOPICS for channel in topic.channels}
        self.videos: dict[str, Video] = {}
        self._originals: list[Video] = []
        for age in sorted((random.uniform(0, _AGE_DAYS * DAY) for _ in range(size)), reverse=True):
            self.upload(now - age)

    def upload(self, now: float) -> Video:
        item_id = f"v{len(self.videos) + 1}"
        if self._originals and self._random.random() < REUPLOAD_SHARE:
            video = self._copy(item_id, now)
        else:
            self._originals.append(video := self._new(item_id, now))
        self.videos[item_id] = video
        return video

    def _new(self, item_id: str, now: float) -> Video:
        random, (topic, subject, form, part) = self._random, next(self._ideas)
        title = form.format(subject) + (f", part {part}" if part > 1 else "")
        title, channel = title[0].upper() + title[1:], random.choice(topic.channels)
        style, seconds = topic.formats[form], random.randint(_SHORTEST, _LONGEST)
        text = f"{title}. A video about {subject}, from {channel}."
        appeal = random.betavariate(5, 2) * self._polish[channel] * 0.5 ** ((seconds - _SHORTEST) / _HALVING_SECONDS)
        return Video(item_id, item_id, title, text, topic.name, subject, style, channel, seconds, now, appeal)

    def _copy(self, item_id: str, now: float) -> Video:
        """Of a video that does well, under another channel's name."""
        random = self._random
        source = max(random.choices(self._originals, k=3), key=lambda video: video.appeal)
        title = source.title + random.choice(REUPLOAD_SUFFIXES)
        return replace(source, item_id=item_id, title=title, channel=random.choice(REUPLOADERS), published=now)


def _ideas(random: Random) -> Iterator[tuple[Topic, str, str, int]]:
    """Each subject in each format, and then their second parts."""
    ideas = [(topic, subject, form) for topic in TOPICS for subject in topic.subjects for form in topic.formats]
    for part in count(1):
        random.shuffle(ideas)
        yield from ((*idea, part) for idea in ideas)
