"""The lake's copy of the registry: what is kept of it, how it is read, and training past a damaged champion."""

import pyarrow as pa
from worlds import planted

from freshfeed.batch import champion, train
from freshfeed.batch.champion import crowned, pruned, record_standing
from freshfeed.feed.plans import Plans
from freshfeed.lake import MODELS, PUBLISHED
from freshfeed.models.standing import Promotion, Standing
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.training.registry import Registry


def store_damaged(home, versions):
    home.lake.append(
        MODELS, home.spark.createDataFrame(pa.table({"version": versions, "model": [b"?"] * len(versions)}))
    )
    registry = Registry(home.settings)
    registry.state()
    assert [registry.register({"model.npz": str(each).encode()}, {}, {}, {}) for each in versions] == versions
    return registry


def test_only_the_versions_that_nothing_needs_are_deleted(home, monkeypatch):
    monkeypatch.setattr(champion, "KEPT", 1)
    registry = store_damaged(home, versions := [1, 2, 3, 4, 5, 6, 7])
    history = [Promotion(version=each, at=each) for each in (5, 4, 2, 1)]
    home.lake.replace(PUBLISHED, home.lake.read(PUBLISHED), {"version": "night", "at": 2.5})
    standing = pruned(home.lake, Standing(history=history, versions=versions), {3, "champion"}, registry.delete)
    needed = [2, 3, 4, 5, 7]  # the published night's, a pinned one, the previous, the champion and the latest
    assert standing.versions == sorted(row.version for row in home.lake.read(MODELS).collect()) == needed
    assert sorted(int(each.version) for each in registry._client.search_model_versions()) == needed
    assert sorted(int(file.read_text()) for file in home.path.glob("mlflow/artifacts/**/model.npz")) == needed


def test_a_damaged_champion_is_replaced_and_its_stamp_is_parsed_once_per_commit(home, monkeypatch):
    home.configure(training={"trees": 5}, online={"bits": 10})
    store_damaged(home, [1])
    record_standing(home.lake, crowned(Standing(versions=[1]), 1))
    reader = LakeReader(home.settings)
    assert reader.standing() is reader.standing()
    columns = Plans(home.settings).features.columns
    samples = planted({"click": lambda x: 4 * x["duration"] - 3}, columns, ["duration"], 5000)
    monkeypatch.setattr(train, "replayed_samples", lambda *_: (samples, "impressions"))
    assert "Model 1 cannot serve, so it is no rival. A model's file is damaged" in home.run("train").err
    assert reader.standing().version == 2
