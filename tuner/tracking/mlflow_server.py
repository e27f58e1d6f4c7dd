"""MLflow: on SQLite under `home`, or the server at tracking.uri."""

import logging
import os
import sqlite3
import sys
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Literal, NoReturn
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from pydantic import BaseModel

from servetune.tuner.base.urls import scrubbed
from servetune.tuner.stores.sqlite import create_once, sqlite_url

# MLflow reads this when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Its own retries take minutes, and the outbox tries again anyway.
for _name, _value in {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag, ViewType  # noqa: E402

_KEY_TAG = "servetune.key"
_LONGEST_CAUSE = 200
# Or the UI opens the experiment on its view of traces, which has no runs.
_RUNS_VIEW = {"mlflow.experimentKind": "custom_model_development"}


class RunRecord(BaseModel):
    key: str
    parent: str | None  # its key
    experiment: str
    name: str
    tags: dict[str, str]
    params: dict[str, str] = {}
    metrics: dict[str, float] = {}
    artifacts: list[Path] = []
    artifact_folders: dict[str, str] = {}  # by file, for those that do not lie at the top
    status: Literal["RUNNING", "FINISHED", "FAILED", "KILLED"] = "RUNNING"
    start_ms: int
    end_ms: int | None = None


class TrackingDown(Exception):
    """Its text holds no credentials."""


def store_file(home: Path) -> Path:
    return home / "mlflow.db"


class TrackingServer:
    def __init__(self, home: Path, uri: str | None, experiment: str) -> None:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._home, self._uri, self.experiment = home, uri, experiment
        self.name, self.is_in_home = str(store_file(home)), not uri
        if uri:
            # MLflow gets the credentials apart from the URL, which it copies into messages.
            parts = urlsplit(uri)
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
            if parts.password is not None:
                os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username or "")
                os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
            elif parts.username:
                os.environ["MLFLOW_TRACKING_TOKEN"] = unquote(parts.username)
        self._experiment_ids: dict[str, str] = {}
        self._run_ids: dict[str, str] = {}
        self._never_sent: set[str] = set()

    def expect(self, key: str) -> None:
        """Saves looking for a run that the server cannot have yet."""
        self._never_sent.add(key)

    def within_home(self, file: Path) -> Path:
        """A run may be sent only after its home has been copied elsewhere."""
        return file.relative_to(self._home) if file.is_relative_to(self._home) else file

    def known_id(self, key: str) -> str | None:
        return self._run_ids.get(key)

    def send(self, run: RunRecord) -> None:
        """Sending a run again, whole or after a part of it arrived, makes no second one."""
        try:
            self._send(run)
        except Exception as error:  # from HTTP, a database, or whichever artifact store the server names
            raise TrackingDown(scrubbed(error, self._uri or "")[:_LONGEST_CAUSE]) from None

    def _send(self, run: RunRecord) -> None:
        client, experiment, tags = self._client, self._experiment_id(run.experiment), dict(run.tags)
        if run_id := self._find(run.key, experiment):
            if client.get_run(run_id).info.lifecycle_stage == "deleted":  # it takes no more writes
                return
        else:
            tags[_KEY_TAG] = run.key
            if parent := run.parent and self._find(run.parent, experiment):
                tags["mlflow.parentRunId"] = parent
            self._never_sent.discard(run.key)
            run_id = client.create_run(experiment, run.start_ms, tags, run.name).info.run_id
            self._run_ids[run.key], tags = run_id, {}
        client.log_batch(
            run_id,
            [Metric(key, value, run.end_ms or run.start_ms, 0) for key, value in run.metrics.items()],
            [Param(*item) for item in run.params.items()],
            [RunTag(*item) for item in tags.items()],
        )
        for stored in run.artifacts:
            if (file := self._home / stored).is_file():  # one may have gone since
                client.log_artifact(run_id, str(file), run.artifact_folders.get(str(stored)))
        if run.status != "RUNNING":
            client.set_terminated(run_id, run.status, run.end_ms)

    def _find(self, key: str, experiment: str) -> str | None:
        if key not in self._run_ids and key not in self._never_sent:
            for found in self._client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", ViewType.ALL):
                self._run_ids[key] = found.info.run_id
        return self._run_ids.get(key)

    @cached_property
    def _client(self) -> MlflowClient:
        if self._uri:
            return MlflowClient(self.name)
        url = create_once(store_file(self._home), MlflowClient)
        follow_a_move(self._home)
        return MlflowClient(url)

    def _experiment_id(self, name: str) -> str:
        if name not in self._experiment_ids:
            client, artifacts = self._client, None if self._uri else (self._home / "artifacts").as_uri()
            with FileLock(f"{store_file(self._home)}.lock"):
                found = client.get_experiment_by_name(name)
                if found and found.lifecycle_stage == "deleted":  # its name cannot be used again
                    client.restore_experiment(found.experiment_id)
                self._experiment_ids[name] = (
                    found.experiment_id if found else client.create_experiment(name, artifacts, _RUNS_VIEW)
                )
        return self._experiment_ids[name]


def follow_a_move(home: Path) -> None:
    """MLflow stores where artifacts are by absolute path, and has no call that changes it."""
    here = (home / "artifacts").as_uri()
    with closing(sqlite3.connect(store_file(home), timeout=60)) as connection, connection:
        elsewhere = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location != ?"
        for (old,) in connection.execute(elsewhere, [here]).fetchall():
            if old.startswith("file:") and old.endswith("/artifacts"):
                for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                    connection.execute(
                        f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"here": here, "old": old},
                    )


def serve_ui(home: Path, port: int) -> NoReturn:
    """Becomes the MLflow server, so that signals reach it directly."""
    follow_a_move(home)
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
