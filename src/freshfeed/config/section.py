"""What all sections of the settings share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]*$", max_length=64)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Weight = Annotated[float, Field(ge=-1000, le=1000)]


class Section(
    BaseModel, extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False, coerce_numbers_to_str=True
): ...


def problems(error: ValidationError) -> str:
    """Each bad key with its fault, and never its value, which may be a secret."""
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
