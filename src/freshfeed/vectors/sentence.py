"""Content vectors from a sentence model."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from freshfeed.errors import FreshfeedError
from freshfeed.similarity.rows import Floats


def sentence_vectors(texts: Sequence[str], model: str) -> Floats:
    """There must be a text."""
    return np.asarray(_loaded(model).encode(list(texts), show_progress_bar=False), np.float32)


@cache
def _loaded(model: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise FreshfeedError("A `sentence` vector needs: pip install 'freshfeed[sentence]'") from None
    try:
        return SentenceTransformer(model)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FreshfeedError(f"Cannot load the sentence model {model!r}: {cause}") from None
