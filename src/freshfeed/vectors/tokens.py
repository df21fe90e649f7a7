"""Text in any language as hashed tokens."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshfeed.live.hashing import Keys
from freshfeed.live.item_batch import exploded
from freshfeed.live.labels import text_key

# Scripts without spaces between words. Each of their characters is a token, and each two in a row are a term too.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# A word's first letters stand for its other forms, in any language that inflects at the end.
_STEM = 5
_MIX = 0x2545F4914F6CDD1D


class Terms(NamedTuple):
    """Entry e says that row `owners[e]` has the term `keys[e]`."""

    owners: Keys
    keys: Keys


class Tokens:
    """The words of each text, in order."""

    def __init__(self, texts: pa.Array) -> None:
        plain = pc.utf8_lower(pc.utf8_normalize(texts.fill_null(""), "NFKC"))
        is_ascii = pc.all(pc.string_is_ascii(plain), min_count=0).as_py()
        spaced = plain if is_ascii else pc.replace_substring_regex(plain, f"({_UNSPACED})", r" \1 ")
        split = pc.split_pattern_regex(spaced, r"[^\pL\pN\pM]+")
        is_word = pc.not_equal(split.flatten(), "")
        encoded = split.flatten().filter(is_word).dictionary_encode()
        self.owners: Keys = pc.list_parent_indices(split).filter(is_word).to_numpy()
        self._words, self._codes = encoded.dictionary, encoded.indices.to_numpy()
        self.keys = keys_of(self._words)[self._codes]

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self._words, f"^(?:{pattern})$").take(self._codes), np.bool_)

    @property
    def terms(self) -> Terms:
        """The words, their stems, and the pairs of unspaced characters."""
        is_unspaced = self.matching(_UNSPACED)
        stems = keys_of(pc.utf8_slice_codeunits(self._words, 0, _STEM), kind=1)[self._codes]
        firsts = np.flatnonzero(is_unspaced[:-1] & is_unspaced[1:] & (self.owners[:-1] == self.owners[1:]))
        return Terms(
            np.concatenate([self.owners, self.owners[~is_unspaced], self.owners[firsts]]),
            np.concatenate([self.keys, stems[~is_unspaced], self.keys[firsts] * _MIX + self.keys[firsts + 1]]),
        )


def label_terms(labels: pa.Array) -> Terms:
    """From a list of labels per row. A label is one term, whatever its case."""
    values, owners = exploded(labels)
    encoded = pc.utf8_lower(values.fill_null("")).dictionary_encode()
    return Terms(owners, keys_of(encoded.dictionary, kind=2)[encoded.indices.to_numpy()])


def keys_of(texts: pa.Array, kind: int = 0) -> Keys:
    return np.array([text_key(text, kind) if text else 0 for text in texts.to_pylist()], np.int64)
