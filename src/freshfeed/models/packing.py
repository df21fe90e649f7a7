"""A model file: named arrays and one JSON text in an `.npz`. It is never a pickle."""

import io
from collections.abc import Mapping
from typing import Any
from zipfile import BadZipFile

import numpy as np
import orjson

from freshfeed.errors import FreshfeedError
from freshfeed.live.hashing import Records

FORMAT = 1


def packed(about: Mapping[str, Any], arrays: Mapping[str, Records]) -> bytes:
    file, text = io.BytesIO(), orjson.dumps({**about, "format": FORMAT})
    np.savez(file, allow_pickle=False, about=np.frombuffer(text, np.uint8), **arrays)
    return file.getvalue()


def unpacked(blob: bytes) -> tuple[dict[str, Any], dict[str, Records]]:
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(blob), allow_pickle=False))
        about = orjson.loads(arrays.pop("about").tobytes())
        found = about.pop("format")
    except (BadZipFile, KeyError, ValueError):
        raise FreshfeedError(
            "A model's file is damaged, or not Freshfeed's. `freshfeed train` makes another."
        ) from None
    if found != FORMAT:
        raise FreshfeedError(f"A model has format {found}, and this release reads format {FORMAT}. Upgrade Freshfeed.")
    return about, arrays


def sparse(name: str, dense: Records, usual: Records | int = 0) -> dict[str, Records]:
    """The values that differ from `usual`. Most hashed slots are never used."""
    places = np.flatnonzero(dense != usual).astype(np.uint32)
    return {f"{name}_shape": np.array(dense.shape), f"{name}_places": places, f"{name}_values": dense.ravel()[places]}


def dense(name: str, arrays: Mapping[str, Records], usual: Records | int = 0) -> Records:
    whole = np.full(arrays[f"{name}_shape"], usual, arrays[f"{name}_values"].dtype)
    whole.ravel()[arrays[f"{name}_places"]] = arrays[f"{name}_values"]
    return whole
