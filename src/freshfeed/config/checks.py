"""The settings of the two steps that can stop a night: the data check and the quality gate."""

from pydantic import Field, PositiveInt

from freshfeed.config.section import Section


class DataCheck(Section):
    enabled: bool = Field(True, description="Stop a night whose day is clearly broken.")
    min_events: PositiveInt = Field(1000, description="A log with fewer on a usual day is not judged.")
    min_volume: float = Field(0.2, ge=0, lt=1, description="Of a usual day's events, the least that the day may have.")
    max_volume: float = Field(10, gt=1, description="And the most, as a multiple of the week's largest day.")
    min_mix: float = Field(0.1, ge=0, lt=1, description="The least of its usual users, items, and events of each type.")
    max_quarantined: float = Field(0.25, gt=0, le=1, description="By how much the rejected share of events may rise.")


class QualityGate(Section):
    enabled: bool = Field(True, description="Keep the live version if the new lists are clearly worse.")
    min_anchors: PositiveInt = Field(200, description="A list with fewer anchors in the live version is not compared.")
    max_loss: float = Field(0.5, gt=0, le=1, description="Of its anchors, length, items or hits, what a list may lose.")
    min_hits: PositiveInt = Field(100, description="Hit rates are compared if the live list has this many hits.")
