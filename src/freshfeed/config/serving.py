"""The settings of the API's processes, of what they hold in memory, and of Kafka."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr

from freshfeed.config.section import Properties, Section


class Serve(Section):
    host: str = Field("127.0.0.1", description="Any address but loopback needs `api_key`.")
    port: int = Field(8000, ge=0, le=65_535, description="0 takes a free one.")
    workers: int = Field(1, ge=1, le=256, description="Processes that answer; one per core.")
    api_key: SecretStr | None = Field(None, min_length=1, description="If set, every call but the probes needs it.")
    admin_key: SecretStr | None = Field(None, min_length=1, description="Unset: generated, in the home's `admin.key`.")
    redis_timeout_ms: PositiveFloat = Field(250, description="A Redis that is slower counts as down, for a second.")
    busy_ms: PositiveFloat = Field(25, description="The funnel narrows while a worker is this far behind.")
    user_copies_mb: PositiveInt = Field(64, description="Each worker's copies of its latest users' state.")
    demo: Literal["simulated", "own_log"] | None = Field(
        None, description="Set by `demo`: the console says whose data it shows, and lets a visitor be a user."
    )

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.admin_key)


class Pool(Section):
    size: PositiveInt = Field(2_000_000, description="Items that the API holds and can serve, by priority.")
    hot_lists_mb: NonNegativeFloat = Field(256, description="Lists that it holds, by their anchor's priority.")
    live_lists_mb: NonNegativeFloat = Field(64, description="Live lists that it holds, by their anchor's priority.")
    counters: PositiveInt = Field(5_000_000, description="Live counters that it holds, the latest.")
    popularity: NonNegativeFloat = Field(1, description="What each long-term fan adds to an item's priority.")
    impressions: NonNegativeFloat = Field(0.05, description="What each of today's impressions adds.")
    freshness: NonNegativeFloat = Field(10, description="What being new adds.")
    half_life_hours: PositiveFloat = Field(24, description="That addition halves at this age.")

    def priority(self, hours_old: Any, impressions: Any, popularity: Any) -> Any:
        """VK's priority, always above 0. It takes arrays or Spark's columns."""
        bonus = self.freshness * 0.5 ** (hours_old / self.half_life_hours)
        return bonus + self.impressions * impressions + self.popularity * popularity + 2.0**-20


class Seen(Section):
    days: float = Field(30, ge=1, le=3650, description="An item that was only shown may return after this.")


class Kafka(Section):
    servers: str | None = Field(None, description="`host:port`, separated by commas. Unset: a private broker.")
    prefix: str = Field("freshfeed.", pattern=r"^[\w.-]*$", description="Starts every topic's name.")
    partitions: PositiveInt = Field(2, description="Of the topics `events` and `served`, when they are created.")
    keep_days: NonNegativeFloat = Field(7, description="`nightly` deletes archived records that are older.")
    archive_seconds: PositiveFloat = Field(60, description="Between the batches of `streaming/archive.py`.")
    batch_size: PositiveInt = Field(500_000, description="The most messages that the archive takes in one batch.")
    client: Properties = Field({}, description="librdkafka properties, such as `security.protocol`.")
    spark: Properties = Field({}, description="Java properties for Spark, over those derived from `client`.")
