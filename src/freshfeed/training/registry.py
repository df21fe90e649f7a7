"""MLflow: a run for each training, a version for each model, and the alias `champion`. No server ever asks it."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.models.serving import CHAMPION

# MLflow reads these when it is imported. By default it reports to its makers, and retries for four minutes.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

_FOLDER = "model"


class RegistryError(FreshfeedError): ...


class Registry:
    def __init__(self, settings: Settings) -> None:
        config, folder = settings.mlflow, settings.home / "mlflow"
        self._name, self._artifacts = config.name, config.artifacts
        self._url = config.url.get_secret_value() if config.url else f"sqlite:///{quote(str(folder / 'mlflow.db'))}"
        if not config.url:
            folder.mkdir(parents=True, exist_ok=True)
        if not self._artifacts and not self._url.startswith(("http", "databricks")):  # else: the working directory
            self._artifacts = (folder / "artifacts").as_uri()
        logging.getLogger("alembic").setLevel(logging.ERROR)
        with self._calling():
            self._client = MlflowClient(self._url, self._url)

    def state(self) -> tuple[int, int | None]:
        """The latest version, and the one that has the alias."""
        with self._calling():
            try:
                model = self._client.get_registered_model(self._name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                model = self._client.create_registered_model(self._name)
        alias = model.aliases.get(CHAMPION)
        return max((int(each.version) for each in model.latest_versions or ()), default=0), alias and int(alias)

    def register(
        self,
        files: Mapping[str, bytes],
        params: Mapping[str, object],
        metrics: Mapping[str, float],
        tags: dict[str, str],
    ) -> int:
        client, now = self._client, int(time.time() * 1000)
        with self._calling(), tempfile.TemporaryDirectory() as folder:
            known = client.get_experiment_by_name(self._name)
            experiment = known.experiment_id if known else client.create_experiment(self._name, self._artifacts)
            run = client.create_run(experiment, tags=tags).info
            client.log_batch(
                run.run_id,
                [Metric(name, value, now, 0) for name, value in metrics.items()],
                [Param(name, str(value)) for name, value in params.items()],
            )
            for name, content in files.items():
                (Path(folder) / name).write_bytes(content)
            client.log_artifacts(run.run_id, folder, _FOLDER)
            client.set_terminated(run.run_id)
            return int(
                client.create_model_version(self._name, f"{run.artifact_uri}/{_FOLDER}", run.run_id, tags).version
            )

    def set_champion(self, version: int | None) -> None:
        with self._calling():
            if version is None:
                self._client.delete_registered_model_alias(self._name, CHAMPION)
            else:
                self._client.set_registered_model_alias(self._name, CHAMPION, str(version))

    def delete(self, version: int) -> None:
        """With its files. Its run stays."""
        with self._calling():
            for each in self._client.search_model_versions(f"version_number = {version}"):
                if each.name == self._name and each.source:
                    get_artifact_repository(each.source, self._url).delete_artifacts()
                    self._client.delete_model_version(self._name, str(version))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (MlflowException, SQLAlchemyError, OSError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            if password := urlsplit(self._url).password:
                cause = cause.replace(password, "***").replace(unquote(password), "***")
            raise RegistryError(f"MLflow failed: {cause[:400]} Check mlflow.url.") from None
