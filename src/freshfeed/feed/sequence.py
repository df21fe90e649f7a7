"""What a GRU expects after a user's latest positives."""

from collections.abc import Mapping

import numpy as np

from freshfeed.feed.profile import Profile
from freshfeed.live.hashing import NO_KEYS, Keys, Records
from freshfeed.similarity.rows import Floats
from freshfeed.vectors.gru import states_of


def expected(model: Mapping[str, Records], profile: Profile, n: int) -> tuple[Keys, Floats]:
    """The hashes of the best n items and their odds against the first. The model's `hashes` ascend."""
    hashes, anchors = model["hashes"], profile.anchors.keys  # the live ones first, and of those the latest
    rows = np.searchsorted(hashes, anchors).clip(max=len(hashes) - 1)
    if not len(rows := rows[hashes[rows] == anchors][: model["window"][0]]):
        return NO_KEYS, np.zeros(0, np.float32)
    scores = np.einsum("if,f->i", model["items"], states_of(rows[None, ::-1], model)[0])
    best = np.argpartition(-scores, n)[:n] if n < len(scores) else np.arange(len(scores))
    best = best[np.argsort(-scores[best], kind="stable")]
    return hashes[best], np.exp(scores[best] - scores[best[0]])
