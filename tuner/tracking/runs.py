"""A command's MLflow run and its children, from their start to their end."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from servetune.tuner.base.console import say
from servetune.tuner.base.text import as_typed, flatten
from servetune.tuner.tracking.mlflow_server import RunRecord
from servetune.tuner.tracking.outbox import Outbox


def _now_ms() -> int:
    return int(time.time() * 1000)


def _as_text(tree: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_typed(value) for key, value in flatten(tree).items()}


class TrackedRun:
    """As a context manager it shows as running meanwhile. Otherwise it appears once it has ended."""

    def __init__(self, box: Outbox, name: str, tags: Mapping[str, str], parent: str | None = None) -> None:
        self._box, self._inherited = box, tags
        self._run = RunRecord(
            key=secrets.token_hex(16),
            parent=parent,
            experiment=box.server.experiment,
            name=name,
            tags=dict(tags),
            start_ms=_now_ms(),
        )
        self._ending: Any = "FINISHED"

    @property
    def key(self) -> str:
        return self._run.key

    @property
    def id(self) -> str | None:
        """MLflow's, once its server has seen the run."""
        return self._box.server.known_id(self._run.key)

    def __enter__(self) -> "TrackedRun":
        self._box.put(self._run)
        self._box.send()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception):
            self.fail(str(error))
        elif error:
            self._ending = "KILLED"
        with self.ending():
            pass

    @contextmanager
    def ending(self) -> Iterator[None]:
        """What is stored inside is stored together with the ended run, or neither is."""
        with self._box.database.transaction():
            yield
            self._run.status, self._run.end_ms = self._ending, _now_ms()
            self._box.put(self._run)
        self._box.send()

    def child(self, name: str, stage: str) -> "TrackedRun":
        return TrackedRun(self._box, name, {**self._inherited, "stage": stage}, self._run.key)

    def log(
        self, params: Mapping[str, Any] | None = None, metrics: Mapping[str, float | None] | None = None
    ) -> None:
        self._run.params |= _as_text(params or {})
        self._run.metrics |= {key: value for key, value in (metrics or {}).items() if value is not None}

    def tag(self, key: str, value: str) -> None:
        self._run.tags[key] = value

    @property
    def name(self) -> str:
        return self._run.name

    def rename(self, name: str) -> None:
        self._run.name = name
        self.tag("mlflow.runName", name)  # this is what renames a run that MLflow has already

    def amend(self) -> None:
        """Sends what was learnt of it after it ended."""
        self._box.put(self._run)
        self._box.send()

    def fail(self, reason: str, pruned: bool = False) -> None:
        self.tag("pruned" if pruned else "failure", reason)
        self._ending = "KILLED" if pruned else "FAILED"

    def attach(self, file: Path, folder: str | None = None) -> None:
        stored = self._box.server.within_home(file)
        self._run.artifacts.append(stored)
        if folder:
            self._run.artifact_folders[str(stored)] = folder


@contextmanager
def tracked_run(
    box: Outbox, name: str, tags: Mapping[str, Any], params: Mapping[str, Any], parent: str | None = None
) -> Iterator[TrackedRun]:
    """A command's own run. Its children inherit its tags."""
    with box.database.lock(f"runs-{box.owner}", wait=True):
        box.send_leftovers()
        run = TrackedRun(box, name, _as_text(tags), parent)
        run.log(params)
        try:
            with run:
                yield run
        finally:
            if box.met_an_outage:
                box.send(insist=True)
                box.send_leftovers()
                if waiting := box.waiting():
                    say(f"{waiting} runs wait for MLflow. Send them with `{box.sync_command()}`.")
