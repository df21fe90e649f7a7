"""A builder as one file, in which the night hands it to the stream. It is never a pickle."""

from collections.abc import Mapping
from typing import Any

from freshfeed.builder.build import Builder, Models
from freshfeed.builder.content import Encoder
from freshfeed.builder.judge import Judge
from freshfeed.builder.library import Library
from freshfeed.config.lists import ItemList
from freshfeed.live.hashing import Records
from freshfeed.models.packing import packed, unpacked
from freshfeed.vectors.index import Layout

_JUDGES = ("relevance", "attractiveness")


def builder_file(builder: Builder) -> bytes:
    library, encoder = builder.library, builder.library.encoder
    groups = {"items": library.arrays, "text": encoder.text}
    groups["centres"] = {name: layout.centres for name, layout in library.layouts.items()}
    judges = {}
    for name, models in builder.models.items():
        for kind in _JUDGES:
            if judge := getattr(models, kind):
                judges[f"{name}.{kind}"] = judge[:3]
                groups[f"{name}.{kind}"] = {"nodes": judge.nodes, "leaves": judge.leaves}
    # An array's name in the file is its number, since a vector's name is the user's text.
    named = [(group, name, array) for group, arrays in groups.items() for name, array in arrays.items()]
    about = {
        "arrays": [each[:2] for each in named],
        "ids": library.ids,
        "lists": {name: each.model_dump() for name, each in library.lists.items()},
        "given": encoder.given,
        "sentences": encoder.sentences,
        "probes": {name: layout.probes for name, layout in library.layouts.items()},
        "copy_limits": builder.copy_limits,
        "thresholds": {name: str(models.threshold) for name, models in builder.models.items()},
        "judges": judges,
    }
    return packed(about, {str(at): each[2] for at, each in enumerate(named)})


def read_builder(file: bytes) -> Builder:
    about, arrays = unpacked(file)
    groups: dict[str, dict[str, Records]] = {}
    for at, (group, name) in enumerate(about["arrays"]):
        groups.setdefault(group, {})[name] = arrays[str(at)]
    library = Library(
        {name: ItemList(**each) for name, each in about["lists"].items()},
        Encoder(groups["text"], about["given"], about["sentences"]),
        about["ids"],
        groups["items"],
        {name: Layout(groups["centres"][name], probes) for name, probes in about["probes"].items()},
    )
    models = {
        name: Models(threshold=float(threshold), **{kind: _judge(f"{name}.{kind}", about, groups) for kind in _JUDGES})
        for name, threshold in about["thresholds"].items()
    }
    return Builder(library, about["copy_limits"], models)


def _judge(key: str, about: Mapping[str, Any], groups: Mapping[str, Mapping[str, Records]]) -> Judge | None:
    return Judge._make([*about["judges"][key], groups[key]["nodes"], groups[key]["leaves"]]) if key in groups else None
