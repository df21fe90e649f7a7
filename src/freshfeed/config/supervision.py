"""The settings of `freshfeed up`: its watchdog, its schedule, what is monitored, and its alerts."""

from typing import Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from freshfeed.config.section import Section

Fault = Literal["coverage", "drift", "calibration", "orphans", "stopped", "refused"]


class Watchdog(Section):
    check_seconds: PositiveFloat = Field(30, description="Between checks of progress. An exit is noticed at once.")
    stall_seconds: PositiveFloat = Field(120, description="A part that fails its checks for this long is restarted.")
    start_seconds: PositiveFloat = Field(600, description="The same after a start, and for an archive that is late.")
    backoff_seconds: PositiveFloat = Field(1, description="The pause before a restart. It doubles with each failure.")
    max_backoff_seconds: PositiveFloat = Field(60, description="The longest such pause.")
    alert_after: PositiveInt = Field(3, description="Failures in a row that raise an alert.")


class Schedule(Section):
    at: str | None = Field(
        "02:00", pattern=r"^([01]?\d|2[0-3]):[0-5]\d$", description="When `up` runs `nightly`, in UTC. `null`: never."
    )
    retry_seconds: PositiveFloat = Field(300, description="The pause after a failure. It doubles with each.")
    max_hours: PositiveFloat = Field(12, description="A run that takes longer is ended, and has failed.")
    max_training_hours: PositiveFloat = Field(2, description="The same for a run of `train` between the nights.")

    @field_validator("at", mode="before")
    @classmethod
    def _as_written(cls, given: object) -> object:
        """YAML reads 14:30 as a number in base 60."""
        return f"{given // 60}:{given % 60:02}" if isinstance(given, int) and given >= 60 else given


class Monitoring(Section):
    every_minutes: PositiveFloat | None = Field(5, description="Between the stream's checks. `null`: none.")
    window_minutes: PositiveFloat = Field(60, le=1440, description="What is recent. A small site needs more.")
    days: int = Field(7, ge=1, le=28, description="Earlier days, whose same hours are the reference.")
    min_samples: PositiveInt = Field(1000, description="A window with fewer is compared with no other.")
    max_samples: PositiveInt = Field(5000, description="About this many are drawn from each window.")
    max_coverage_loss: float = Field(0.75, gt=0, le=1, description="The share of its coverage that a feature may lose.")
    max_psi: PositiveFloat = Field(2, description="A larger PSI alerts, if it is also three times the usual one.")
    max_miscalibration: float = Field(2, gt=1, description="The factor by which a mean prediction may miss the rate.")
    max_orphan_share: float = Field(0.5, gt=0, le=1, description="Of the clicks that name a request.")
    alerts: list[Fault] = Field(list(get_args(Fault)), description="The faults that count. All figures are shown.")

    @model_validator(mode="after")
    def _draws_enough(self) -> Self:
        if self.max_samples < 2 * self.min_samples:
            raise ValueError("max_samples must be at least twice min_samples, since the draw is by chance")
        return self


class Alerts(Section):
    webhook: SecretStr | None = Field(None, description="URL to which each alert is posted as JSON.")
    smtp: SecretStr | None = Field(None, description="`smtp://user:password@host:587`, or `smtps://` for port 465.")
    mail_to: list[str] = Field([], description="The addresses that get each alert through `smtp`.")
    mail_from: str | None = Field(None, description="Unset: the first of `mail_to`.")

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if self.webhook and not _is_url(self.webhook, ("http", "https")):
            raise ValueError("webhook must look like https://host/path")
        if self.smtp and not _is_url(self.smtp, ("smtp", "smtps")):
            raise ValueError("smtp must look like smtp://user:password@host:587, with the password percent-encoded")
        if bool(self.smtp) != bool(self.mail_to):
            raise ValueError("mail needs both smtp and mail_to")
        return self


def _is_url(url: SecretStr, schemes: tuple[str, str]) -> bool:
    try:
        parts = urlsplit(url.get_secret_value())
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its text may quote the password
        return False
