"""MLflow, on SQLite under `home`."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock

from servetune.tuner.config import flatten
from servetune.tuner.overrides import as_typed
from servetune.tuner.stores import create_once, sqlite_url

# MLflow reads this when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

EXPERIMENT = "servetune"


def store_file(home: Path) -> Path:
    return home / "mlflow.db"


class TrackedRun:
    def __init__(self, client: MlflowClient, experiment: str, name: str, tags: Mapping[str, str]) -> None:
        self._client, self._experiment, self._tags = client, experiment, tags
        self.id: str = client.create_run(experiment, tags=dict(tags), run_name=name).info.run_id
        self._status = "FINISHED"

    def __enter__(self) -> "TrackedRun":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception):
            self.fail(str(error))
        self._client.set_terminated(self.id, "KILLED" if kind is KeyboardInterrupt else self._status)

    def child(self, name: str, stage: str) -> "TrackedRun":
        tags = {**self._tags, "stage": stage, "mlflow.parentRunId": self.id}
        return TrackedRun(self._client, self._experiment, name, tags)

    def log(
        self, params: Mapping[str, Any] | None = None, metrics: Mapping[str, float | None] | None = None
    ) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(
            self.id,
            metrics=[
                Metric(key, value, now, 0) for key, value in (metrics or {}).items() if value is not None
            ],
            params=[Param(key, as_typed(value)) for key, value in flatten(params or {}).items()],
        )

    def tag(self, key: str, value: str) -> None:
        self._client.set_tag(self.id, key, value)

    def fail(self, reason: str) -> None:
        self.tag("failure", reason)
        self._status = "FAILED"

    def attach(self, file: Path) -> None:
        self._client.log_artifact(self.id, str(file))


@contextmanager
def tracked_run(home: Path, name: str, tags: Mapping[str, Any]) -> Iterator[TrackedRun]:
    """A top-level run. Its children inherit its tags."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    client = MlflowClient(create_once(store_file(home), MlflowClient))
    with FileLock(f"{store_file(home)}.lock"):
        found = client.get_experiment_by_name(EXPERIMENT)
        experiment = found.experiment_id if found else _create_experiment(client, home)
        if found and found.lifecycle_stage == "deleted":  # its name cannot be used again
            client.restore_experiment(experiment)
    flat_tags = {key: as_typed(value) for key, value in flatten(tags).items()}
    with TrackedRun(client, experiment, name, flat_tags) as run:
        yield run


def _create_experiment(client: MlflowClient, home: Path) -> str:
    return str(client.create_experiment(EXPERIMENT, artifact_location=(home / "artifacts").as_uri()))


def serve_ui(home: Path, port: int) -> NoReturn:
    """Becomes the MLflow server, so that signals reach it directly."""
    arguments = ["--backend-store-uri", sqlite_url(store_file(home)), "--host", "127.0.0.1"]
    arguments += [
        "--port",
        str(port),
        "--workers",
        "1",
        "--default-artifact-root",
        (home / "artifacts").as_uri(),
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}  # a dozen idle processes
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *arguments], environment)
