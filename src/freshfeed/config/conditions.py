"""Conditions on item attributes, as a scene or a request states them."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from freshfeed.config.section import Section

MAX_CONDITIONS, MAX_OPERANDS = 20, 500
Key = Annotated[str, StringConstraints(min_length=1, max_length=256)]


def _spell_flag(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Value = Annotated[Key, BeforeValidator(_spell_flag, json_schema_input_type=str | float | bool)]


class Reference(Section):
    """A value that each request brings: an attribute of the user, or a key of its context."""

    user: Key | None = None
    context: Key | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.user is None) == (self.context is None):
            raise ValueError("give exactly one of user and context")
        return self


Values = Reference | Annotated[list[Value], Field(max_length=MAX_OPERANDS)] | Value


class Condition(Section):
    any_of: Values | None = Field(None, description="The item has one of these values.")
    none_of: Values | None = Field(None, description="The item has a value, and none of these.")
    at_least: Reference | float | None = Field(None, description="The item's number is this or more.")
    at_most: Reference | float | None = Field(None, description="The item's number is this or less.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if all(operand is None for _, operand in self):
            raise ValueError("give a value, or one of any_of, none_of, at_least and at_most")
        return self


def _expand(given: Any) -> Any:
    """A bare value, list or reference is short for `any_of`."""
    is_full = isinstance(given, Condition) or (isinstance(given, dict) and not {"user", "context"} & set(given))
    return given if is_full else {"any_of": given}


Filter = Annotated[
    dict[Key, Annotated[Condition, BeforeValidator(_expand, json_schema_input_type=Condition | Values)]],
    Field(max_length=MAX_CONDITIONS),
]
