"""The settings of experiment reports."""

import zoneinfo
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import Field, PositiveFloat, ValidationError, field_validator, model_validator

from freshfeed.config.section import Section, problems
from freshfeed.errors import FreshfeedError


class Reading(Section):
    control: str | None = Field(None, description="The arm that the others are compared with.")
    shares: dict[str, PositiveFloat] = Field({}, description="Per arm, its expected share of the users, in any unit.")
    start: datetime | None = Field(None, description="Nothing earlier counts. Unset: the first exposure.")
    end: datetime | None = Field(None, description="Nothing from this time on counts.")
    scenes: list[str] | None = Field(None, description="Where clicks and watches count. Unset: where it runs.")

    @field_validator("start", "end")
    @classmethod
    def _in_utc(cls, instant: datetime | None) -> datetime | None:
        return instant and (instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC))

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.shares) == 1:
            raise ValueError("give the share of each arm, or of none")
        if self.start and self.end and self.start >= self.end:
            raise ValueError("the period's end, which is not included, must come after its start")
        return self

    def under(self, other: "Reading | None") -> "Reading":
        """With what `other` sets."""
        return _checked(self.model_dump() | other.model_dump(exclude_defaults=True)) if other else self


def given_reading(start: str | None, end: str | None, control: str | None, shares: list[str]) -> Reading:
    """From a command line, where a share is `ARM=SHARE`."""
    if bad := [each for each in shares if "=" not in each]:
        raise FreshfeedError(f"--share takes ARM=SHARE, not {bad[0]!r}.")
    pairs = dict(each.removesuffix("%").rsplit("=", 1) for each in shares)
    return _checked({"start": start, "end": end, "control": control, "shares": pairs})


def _checked(values: dict[str, Any]) -> Reading:
    try:
        return Reading(**values)
    except ValidationError as error:
        raise FreshfeedError(f"Bad options for the report. {problems(error.errors())}") from None


class Reports(Section):
    every_minutes: PositiveFloat | None = Field(30, description="Between the stream's reports. `null`: none.")
    confidence: float = Field(0.95, ge=0.5, le=0.999, description="Of the intervals.")
    timezone: str = Field("UTC", description="Where a day ends, for next-day return.")
    day_seconds: float = Field(86_400, ge=1, le=86_400, description="Shorter only for a simulated audience.")
    experiments: dict[str, Reading] = Field({}, description="How to read each, whether served or imported.")

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name != "UTC" and name not in zoneinfo.available_timezones():
            raise ValueError("give a name such as Europe/Berlin")
        return name
