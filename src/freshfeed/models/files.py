"""The files of a model: the whole of it, and a snapshot of its online weights."""

from freshfeed.live.hashing import Records
from freshfeed.models.forest import Floats
from freshfeed.models.online import Learner
from freshfeed.models.packing import dense, packed, sparse, unpacked
from freshfeed.models.ranker import Card, Ranker


def model_file(learner: Learner) -> bytes:
    """The ranker, and FTRL as it stands. An online state is such a file too, so it never meets other trees."""
    return packed({"card": learner.ranker.card.model_dump(mode="json")}, {**learner.ranker.arrays, **learner.arrays})


def read_learner(file: bytes) -> Learner:
    return Learner(*_read(file))


def read_served(file: bytes) -> tuple[Ranker, Floats]:
    """All that a server needs."""
    ranker, arrays = _read(file)
    return ranker, dense("served", arrays)


def snapshot_file(weights: Floats, pair: str, name: str) -> bytes:
    """`pair` names the promotion whose trees the weights belong to."""
    return packed({"pair": pair, "name": name}, sparse("served", weights))


def read_snapshot(file: bytes, pair: str) -> tuple[str, Floats] | None:
    """Its name and its weights, unless they belong to other trees."""
    about, arrays = unpacked(file)
    return (about["name"], dense("served", arrays)) if about["pair"] == pair else None


def _read(file: bytes) -> tuple[Ranker, dict[str, Records]]:
    about, arrays = unpacked(file)
    card = Card(**about["card"])
    return Ranker(card, {name: arrays.pop(name) for name in card.array_names}), arrays
