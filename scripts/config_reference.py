"""Print docs/configuration.md from the settings' own declarations."""

import json
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel

from freshfeed.config import Section, Settings

INTRO = """# Configuration

No config is needed to start. `--config FILE` or `FRESHFEED_CONFIG` names one YAML file; `conf/example.yaml` is one.
The environment overrides it key by key, with `__` between levels: `FRESHFEED_LISTS__ITEMCF__K=50`. An unknown key in
the file, or a value out of range, is an error. `python scripts/config_reference.py` prints this page.

| Key | Default | Meaning |
|---|---|---|"""


def rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        kinds = {".": field.annotation, ".NAME.": (get_args(field.annotation) or [None])[-1]}
        sections = {
            joint: kind for joint, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)
        }
        if field.description:
            is_blank = sections or field.default in (None, {})
            default = (
                "required" if field.is_required() else "" if is_blank else f"`{json.dumps(field.default, default=str)}`"
            )
            yield f"| `{prefix}{name}` | {default} | {field.description} |"
        for joint, section in sections.items():
            yield from rows(section, f"{prefix}{name}{joint}")


if __name__ == "__main__":
    print(INTRO, *rows(Settings), sep="\n")
