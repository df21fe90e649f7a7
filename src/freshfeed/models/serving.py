"""What serves: a ranker, the FTRL weights that are paired with its trees, and where its features are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.hashing import Keys
from freshfeed.models.columns import Column
from freshfeed.models.forest import Floats
from freshfeed.models.ranker import Ranker

CHAMPION = "champion"


class Model(NamedTuple):
    ranker: Ranker
    online: Floats
    places: Keys
    is_unlearnt: NDArray[np.bool_]  # per column
    versions: dict[str, str]  # for the answer

    @classmethod
    def of(cls, ranker: Ranker, online: Floats, columns: Sequence[Column], /, **versions: str) -> "Model":
        """Raises if one of the ranker's features is missing or has changed."""
        places = ranker.places_in(columns)
        return cls(ranker, online, places, ~np.isin(np.arange(len(columns)), places), versions)
