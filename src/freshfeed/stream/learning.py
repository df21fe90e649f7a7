"""Online learning in the stream: each slice of samples updates the champion's FTRL weights."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np
import redis
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.champion import load_model, store_online
from freshfeed.batch.labelling import read_samples
from freshfeed.batch.session import cause_of
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.feed.plans import Plans
from freshfeed.lake import ONLINE, SAMPLES, Lake
from freshfeed.models.files import model_file, read_learner, snapshot_file
from freshfeed.models.online import Learner
from freshfeed.models.weights import tilts_of
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.redis_server import open_store
from freshfeed.state.snapshots import add_summary, put_snapshot, snapshot_note
from freshfeed.training.arrays import fact_columns, samples_of


class OnlineLearning:
    """Slices are learnt in the order of their commits, so a run that resumes from the lake reaches the same weights."""

    def __init__(self, spark: SparkSession, settings: Settings, say: Say) -> None:
        self._settings, self._say = settings, say
        self._lake, self._reader, self._store = Lake(spark, settings), LakeReader(settings), open_store(settings)
        self._columns, self._objectives = Plans(settings).features.columns, list(settings.trained_objectives)
        self._learner: Learner | None = None
        self._pair, self._table, self._problem = "", "", ""
        self._cursor = self._changed = self._saved = 0  # as `labelled`, in microseconds
        self._save_at = 0.0

    def step(self) -> None:
        """It starts no Spark job while nothing is new."""
        try:
            self._step()
        except Exception as error:  # whatever it is, the live query must not end with it
            if not isinstance(error, FreshfeedError | redis.RedisError):
                self._pair = ""  # a slice may be half learnt, so it resumes from the lake
            if self._problem != (problem := cause_of(error)):
                self._say(f"Online learning waits. {problem}")
                self._problem = problem

    def _step(self) -> None:
        standing = self._reader.standing()
        if standing.version is None or self._reader.is_training_held():
            return
        if standing.pair != self._pair:
            self._resume(standing.version, standing.pair, round(standing.labelled * 1e6))
        if not (learner := self._learner):
            return
        if (samples := self._reader.open(SAMPLES.name)) and samples.name != self._table:
            while self._learn(learner):
                pass
            self._table = samples.name
        if self._saved != self._cursor and time.monotonic() >= self._save_at:
            stamp = {"pair": self._pair, "labelled": self._cursor, "changed": self._changed}
            store_online(self._lake, model_file(learner), stamp)
            self._saved, self._save_at = self._cursor, time.monotonic() + self._settings.online.save_seconds
        self._publish(learner, standing.version)

    def _resume(self, version: int, pair: str, labelled: int) -> None:
        """A model that could not be read is tried again at the next step. One that the config refuses is not."""
        self._learner, self._pair, self._table = None, "", ""
        if (stamp := self._lake.stamp(ONLINE)).get("pair") == pair:
            learner = read_learner(bytes(self._lake.read(ONLINE).collect()[0].model))
            self._cursor, self._changed = stamp["labelled"], stamp["changed"]
        else:
            learner, self._cursor, self._changed = load_model(self._lake, version), labelled, 0
        self._pair = pair
        try:
            learner.ranker.places_in(self._columns)
        except FreshfeedError as error:
            raise FreshfeedError(f"Model {version} cannot learn with this config. {error}") from None
        self._learner, self._saved, self._save_at = learner, self._cursor, 0

    def _learn(self, learner: Learner) -> bool:
        """As many whole commits as fit in memory. Returns whether more may wait."""
        config, commit = self._settings.training, F.unix_micros("labelled").alias("commit")
        since = (datetime.now(UTC) - timedelta(days=config.days)).date()
        cursor = F.timestamp_micros(F.lit(self._cursor))
        new = read_samples(self._lake).where((F.col("day") >= since) & (F.col("labelled") > cursor))
        sizes = np.array(sorted(new.groupBy(commit).count().collect()), np.int64).reshape(-1, 2)
        if not len(sizes):
            return False
        last = max(int(np.searchsorted(sizes[:, 1].cumsum(), config.max_samples, "right")) - 1, 0)
        rows = new.where(F.col("labelled") <= F.timestamp_micros(F.lit(int(sizes[last, 0]))))
        if sizes[0, 1] > config.max_samples:  # one slice is too large by itself
            rows = rows.where(F.pmod(F.xxhash64("request_id"), F.lit(int(sizes[0, 1]))) < config.max_samples)
        table = rows.select(
            commit, "item_id", "layout", "features", *fact_columns(self._objectives, "request_id")
        ).toArrow()
        table = table.sort_by([(name, "ascending") for name in ("commit", "closed", "group", "item_id")])
        samples, commits = samples_of(table, self._columns, self._objectives), table["commit"].to_numpy()
        for each in sizes[: last + 1, 0].tolist():
            own = samples.take(slice(*commits.searchsorted([each, each + 1])))
            if learner.feed(own, each / 1e6, self._settings.online.check_samples):
                self._changed = each
            self._cursor = each
        return last + 1 < len(sizes)

    def _publish(self, learner: Learner, version: int) -> None:
        """Also to a Redis that has lost it."""
        name = f"{datetime.fromtimestamp(self._changed / 1e6, UTC):%Y%m%dT%H%M%S.%f}" if self._changed else ""
        counts = {kind: int(learner.trials[kind].sum()) for kind in ("passed", "held_back")}
        note = {"pair": self._pair, "name": name, "labelled": self._cursor / 1e6, **counts}
        if (stored := snapshot_note(self._store)) != note:
            is_new = (stored.get("pair"), stored.get("name")) != (self._pair, name)
            file = snapshot_file(learner.served, self._pair, name) if is_new and name else None
            put_snapshot(self._store, note, file)
            if is_new:
                tilts = tilts_of(learner.ranker, learner.served)
                add_summary(self._store, {"time": time.time(), "version": version, "tilts": tilts})
