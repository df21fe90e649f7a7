"""The train job: samples, a new ranker, the gate, MLflow, and the copy that servers load."""

import time
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any, Literal, NamedTuple

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.backtest.run import replayed_samples
from freshfeed.batch.champion import crowned, load_model, pruned, record_standing, standing_of, store_model
from freshfeed.batch.labelling import label_closed, read_samples
from freshfeed.batch.session import is_local
from freshfeed.batch.turns import publishing_turn, training_turn
from freshfeed.batch.versions import unheld
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say, TooFewSamplesError
from freshfeed.feed.plans import Plans
from freshfeed.lake import SAMPLES, Lake
from freshfeed.models.files import model_file
from freshfeed.models.ranker import Origin, Ranker
from freshfeed.models.samples import Samples
from freshfeed.models.standing import Promotion, Standing
from freshfeed.services.kafka_server import has_log
from freshfeed.training.arrays import fact_columns, samples_of
from freshfeed.training.fit import Boost, boost_here
from freshfeed.training.gate import Contest, contest, split
from freshfeed.training.networks import check_trainable

# When the log is replayed, for want of served samples: always, only while there is no champion, or never.
Replay = Literal["always", "first", "never"]


class PromotionHeldError(FreshfeedError):
    def __init__(self) -> None:
        super().__init__("Training is held by a rollback. `freshfeed rollback --release` ends that.")


class _Material(NamedTuple):
    samples: Samples
    origin: Origin
    labelled: float
    boost: Boost = boost_here


def train(
    spark: SparkSession,
    settings: Settings,
    replay: Replay = "always",
    *,
    force: bool = False,
    last: date | None = None,
    night: str | None = None,
    say: Say = print,
) -> dict[str, Any]:
    """Returns the new `version`, whether it was `promoted`, the `reason`, the `champion`, the `metrics` and more.

    A replay ends with the day `last`. `force` promotes whatever the gate says. Raises a TooFewSamplesError.
    """
    lake, plans = Lake(spark, settings), Plans(settings)
    check_trainable(settings.training)
    with training_turn(settings):
        standing = _unheld(lake)
        if standing.versions:
            standing = _in_step(lake, settings, say)
        champion = _champion(lake, standing, plans, say)
        try:
            material = _served(lake, settings, plans, say)
        except TooFewSamplesError as few:
            if replay == "never" or (replay == "first" and champion):
                raise TooFewSamplesError(f"The served pages have too few samples. {few}") from None
            material = _Material(*replayed_samples(spark, settings, last, say), labelled=0)
        say(f"Training on {len(material.samples):,} samples of {material.origin}")
        outcome = contest(material.samples, material.origin, settings, champion, material.boost, force=force)
        return _enter(lake, settings, plans, outcome, material.labelled, night, say)


def told(report: dict[str, Any]) -> str:
    champion = f"version {report['champion']} stays" if report["champion"] else "the formula ranks"
    verdict = "is the champion" if report["promoted"] else f"was not promoted, so {champion}"
    return f"Model {report['version']} ({', '.join(report['objectives'])}) {verdict}. {report['reason']}"


def _unheld(lake: Lake) -> Standing:
    if (standing := standing_of(lake)).held:
        raise PromotionHeldError
    unheld(lake)
    return standing


def _in_step(lake: Lake, settings: Settings, say: Say) -> Standing:
    """An alias that was moved by hand moves the champion. One that a rollback could not move is moved now."""
    from freshfeed.training.registry import Registry  # slow to import, and most nights of a small log need none

    registry = Registry(settings)
    with publishing_turn(settings, say):
        (latest, alias), standing = registry.state(), _unheld(lake)
        if latest < standing.versions[-1]:
            raise FreshfeedError(
                f"The lake has model {standing.versions[-1]}, and MLflow only {latest}. Give mlflow.url the registry "
                "that made it; or delete the lake's tables `models` and `champion` to start anew."
            )
        if alias == standing.alias == standing.version:
            return standing
        if alias not in (standing.alias, standing.version):
            standing = crowned(standing, alias)
            say(f"MLflow's alias was moved, so {f'model {alias}' if alias else 'the formula'} ranks.")
        registry.set_champion(standing.version)
        record_standing(lake, standing := standing.changed(alias=standing.version))
        return standing


def _champion(lake: Lake, standing: Standing, plans: Plans, say: Say) -> Ranker | None:
    if standing.version is None:
        return None
    try:
        ranker = load_model(lake, standing.version).ranker
        ranker.places_in(plans.features.columns)
    except FreshfeedError as error:
        say(f"Model {standing.version} cannot serve, so it is no rival. {error}")
        return None
    return ranker


def _served(lake: Lake, settings: Settings, plans: Plans, say: Say) -> _Material:
    spark, config, objectives = lake.spark, settings.training, list(settings.trained_objectives)
    if has_log(settings):
        label_closed(spark, settings, say)
    if not lake.exists(SAMPLES):
        raise TooFewSamplesError("None is labelled yet.")
    since = datetime.now(UTC) - timedelta(days=config.days)
    recent = read_samples(lake).where((F.col("day") >= since.date()) & (F.col("closed") > since))
    [(count, labelled)] = recent.agg(F.count("*"), F.unix_micros(F.max("labelled"))).collect()
    recent = recent.where(F.unix_micros("labelled") <= (labelled or 0))
    latest = rows = recent.select("layout", "features", *fact_columns(objectives, "request_id"))
    if count > config.max_samples:
        [cut] = rows.approxQuantile("closed", [1 - config.max_samples / count], 0.1 * config.max_samples / count)
        latest = rows.where(F.col("closed") >= cut)
    samples = samples_of(
        latest.toArrow().sort_by([("closed", "ascending"), ("group", "ascending")]), plans.features.columns, objectives
    )
    split(samples, settings)
    if (workers := config.workers or (1 if is_local(spark) else spark.sparkContext.defaultParallelism)) == 1:
        return _Material(samples, "served", labelled / 1e6)
    from freshfeed.training.distributed import boost_on_spark  # it loads Spark's ML and scikit-learn

    return _Material(samples, "served", labelled / 1e6, partial(boost_on_spark, rows, workers))


def _enter(
    lake: Lake, settings: Settings, plans: Plans, outcome: Contest, labelled: float, night: str | None, say: Say
) -> dict[str, Any]:
    """The files come first and the pointer last, so a run that is killed changes nothing that serves."""
    from freshfeed.training.registry import Registry

    registry, card, file = Registry(settings), outcome.learner.ranker.card, model_file(outcome.learner)
    files = {f"{goal}.ubj": bytes(booster.save_raw("ubj")) for goal, booster in outcome.boosters.items()}
    files |= {"model.npz": file, "card.json": card.model_dump_json(indent=2).encode()}
    files |= {f"{name}.onnx": outcome.learner.ranker.arrays[name].tobytes() for name in card.networks}
    params = settings.training.model_dump() | {"origin": card.origin, "objectives": ",".join(outcome.boosters)}
    registry.state()  # which creates the registered model
    version = registry.register(
        files, params, outcome.metrics, {"won": str(outcome.has_won).lower(), "gate": outcome.reason}
    )
    store_model(lake, version, file)
    with publishing_turn(settings, say):
        standing = _unheld(lake)  # a rollback may have come meanwhile
        standing = standing.changed(versions=[*standing.versions, version])
        if outcome.has_won:
            standing = standing.promoting(Promotion(version=version, at=time.time(), night=night), labelled)
            registry.set_champion(version)
            standing = standing.changed(alias=version)
        report = {"version": version, "promoted": outcome.has_won, "reason": outcome.reason, "time": time.time()}
        standing = pruned(lake, standing, plans.rankers, registry.delete)
        record_standing(lake, standing.after_run(report, card.origin, outcome.metrics))
    return report | {
        "champion": standing.version,
        "origin": card.origin,
        "objectives": list(outcome.boosters),
        "networks": card.networks,
        "metrics": outcome.metrics,
    }
