"""MLflow: on SQLite under `home`, or the server at tracking.uri."""

import logging
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NoReturn
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from pydantic import BaseModel

from servetune.tuner.base.console import say
from servetune.tuner.base.disk import full_disk_behind, writing
from servetune.tuner.base.urls import scrubbed
from servetune.tuner.stores.sqlite import create_once, sqlite_url
from servetune.tuner.tracking.refusals import RunRefused, why_not_taken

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


def store_file(home: Path) -> Path:
    return home / "mlflow.db"


class TrackingServer:
    def __init__(self, home: Path, uri: str | None, experiment: str) -> None:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it logs what it also raises
        self.home, self._uri, self.experiment = home, uri, experiment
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
        self._experiment_ids: dict[str, list[str]] = {}
        self._run_ids: dict[str, str] = {}
        self._never_sent: set[str] = set()

    def expect(self, key: str) -> None:
        """Saves looking for a run that the server cannot have yet."""
        self._never_sent.add(key)

    def within_home(self, file: Path) -> Path:
        """A run may be sent only after its home has been copied elsewhere."""
        return file.relative_to(self.home) if file.is_relative_to(self.home) else file

    def known_id(self, key: str) -> str | None:
        return self._run_ids.get(key)

    def send(self, run: RunRecord) -> None:
        """Sending a run again, whole or after a part of it arrived, makes no second one."""
        with suppress(RunRefused), self._explaining():
            self._send(run)
            return
        self._experiment_ids.pop(run.experiment, None)  # it may just have been deleted, or made by another
        try:
            with self._explaining():
                self._send(run)
        except RunRefused:
            if run_id := self.known_id(run.key):  # or what arrived of it would show as running for ever
                with suppress(RunRefused), self._explaining():
                    self._client.set_terminated(run_id, "FAILED" if run.status == "RUNNING" else run.status)
            raise

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from HTTP, a database, or whichever artifact store the server names
            if self.is_in_home and (full := full_disk_behind(error, store_file(self.home))):
                raise full from None
            raise why_not_taken(error, scrubbed(error, self._uri or "")[:_LONGEST_CAUSE]) from None

    def _send(self, run: RunRecord) -> None:
        client, experiments, tags = self._client, self._experiments(run.experiment), dict(run.tags)
        if run_id := self._find(run.key, experiments):
            if client.get_run(run_id).info.lifecycle_stage == "deleted":  # it takes no more writes
                return
        else:
            tags[_KEY_TAG] = run.key
            if parent := run.parent and self._find(run.parent, experiments):
                tags["mlflow.parentRunId"] = parent
            self._never_sent.discard(run.key)
            run_id = client.create_run(experiments[-1], run.start_ms, tags, run.name).info.run_id
            self._run_ids[run.key], tags = run_id, {}
        client.log_batch(
            run_id,
            [Metric(key, value, run.end_ms or run.start_ms, 0) for key, value in run.metrics.items()],
            [Param(*item) for item in run.params.items()],
            [RunTag(*item) for item in tags.items()],
        )
        for stored in run.artifacts:
            if (file := self.home / stored).is_file():  # one may have gone since
                with writing(self.home / "artifacts" / run_id / "artifacts" / file.name):
                    client.log_artifact(run_id, str(file), run.artifact_folders.get(str(stored)))
        if run.status != "RUNNING":
            client.set_terminated(run_id, run.status, run.end_ms)

    def _find(self, key: str, experiments: list[str]) -> str | None:
        if key not in self._run_ids and key not in self._never_sent:
            for found in self._client.search_runs(experiments, f"tags.`{_KEY_TAG}` = '{key}'", ViewType.ALL):
                self._run_ids[key] = found.info.run_id
        return self._run_ids.get(key)

    @cached_property
    def _client(self) -> MlflowClient:
        if self._uri:
            return MlflowClient(self.name)
        url = create_once(store_file(self.home), MlflowClient)
        follow_a_move(self.home)
        return MlflowClient(url)

    def _experiments(self, name: str) -> list[str]:
        """The ids of the deleted experiments that have stood for this name, and last that of the live one.

        A deleted one keeps its name, and restoring it would bring back every run in it.
        """
        if name not in self._experiment_ids:
            client, artifacts = self._client, None if self._uri else (self.home / "artifacts").as_uri()
            with FileLock(f"{store_file(self.home)}.lock"):
                deleted, free_name, live = self._past_the_deleted(name)
                live = live or client.create_experiment(free_name, artifacts, _RUNS_VIEW)
            if deleted:
                say(f"The MLflow experiment {name!r} is deleted, so runs go to {free_name!r}.", "yellow")
            self._experiment_ids[name] = [*deleted, live]
        return self._experiment_ids[name]

    def _past_the_deleted(self, name: str) -> tuple[list[str], str, str | None]:
        """Their ids, the first of NAME, NAME-2 and so on that is not deleted, and its id if it exists."""
        deleted: list[str] = []
        while True:
            candidate = f"{name}-{len(deleted) + 1}" if deleted else name
            found = self._client.get_experiment_by_name(candidate)
            if not found or found.lifecycle_stage != "deleted":
                return deleted, candidate, found.experiment_id if found else None
            deleted.append(found.experiment_id)

    def page_of_runs(self) -> str:
        """Its path in the UI, whose front page shows traces. Without our experiment, it is the newest's."""
        with self._explaining():
            _, _, live = self._past_the_deleted(self.experiment)
            newest = self._client.search_experiments(max_results=1, order_by=["creation_time DESC"])
        shown = live or next((experiment.experiment_id for experiment in newest), None)
        return f"/#/experiments{f'/{shown}/runs' if shown else ''}?workflowType=machine_learning"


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
