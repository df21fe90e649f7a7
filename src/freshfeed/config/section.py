"""What all sections of the settings share."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]*$", max_length=64)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Weight = Annotated[float, Field(ge=-1000, le=1000)]


class Section(
    BaseModel, extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False, coerce_numbers_to_str=True
): ...


def problems(errors: Iterable[Mapping[str, Any]]) -> str:
    """Each bad key with its fault, and never its value, which may be a secret."""
    # Where a key takes several types, pydantic names each in the path.
    is_type = re.compile(r".*\[.*\]|Reference|constrained-\w+|float").fullmatch
    paths = (([str(part) for part in each["loc"] if not is_type(str(part))], each["msg"]) for each in errors)
    faults = dict.fromkeys(f"{'.'.join(path)}: {fault}" if path else fault for path, fault in paths)
    return "; ".join(list(faults)[:10])
