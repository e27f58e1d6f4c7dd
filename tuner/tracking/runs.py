"""Runs for MLflow. Each is stored in the outbox first, so that neither a kill nor an outage loses one."""

import math
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import delete, func, insert, select, update

from servetune.tuner.base.console import say
from servetune.tuner.cli.overrides import as_typed
from servetune.tuner.config.schema import flatten
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import outbox
from servetune.tuner.tracking.mlflow_server import RunRecord, TrackingDown, TrackingServer

_RETRY_AFTER_S = 60


def _now_ms() -> int:
    return int(time.time() * 1000)


def _as_text(tree: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_typed(value) for key, value in flatten(tree).items()}


class Outbox:
    """A command owns its runs while it lives. After that, the next command that can send them does."""

    def __init__(self, database: Database, server: TrackingServer) -> None:
        self.database, self.server = database, server
        # Both files of a home move with it, so one cannot name the other by its path.
        self._destination = "home" if database.is_in_home and server.is_in_home else server.name
        self.owner = secrets.token_hex(16)
        self.met_an_outage = False
        self._retry_at = -math.inf

    def put(self, run: RunRecord) -> None:
        values = {"run": run.model_dump(mode="json"), "sent": False}
        with self.database.transaction():
            if not self.database.write(update(outbox).where(outbox.c.key == run.key).values(values)):
                row = {"key": run.key, "owner": self.owner, "server": self._destination}
                self.database.write(insert(outbox).values(row | values))
                self.server.expect(run.key)

    def send(self, insist: bool = False) -> None:
        """After a failure it waits a while before it tries again, so that an outage costs little time."""
        if insist or time.monotonic() >= self._retry_at:
            self._send_all_of(self.owner)

    def send_leftovers(self) -> None:
        """Those of commands that have ended. What such a command left running, it was killed in."""
        query = select(outbox.c.owner).where(
            outbox.c.server == self._destination, outbox.c.owner != self.owner
        )
        # The oldest first, so that a sweep's run is there before its jobs' are.
        for (owner,) in self.database.read(query.group_by(outbox.c.owner).order_by(func.min(outbox.c.id))):
            with self.database.lock(f"runs-{owner}") as has_ended:
                if has_ended and not self._send_all_of(owner, killed=True):
                    return

    def waiting(self) -> int:
        query = select(outbox.c.id).where(outbox.c.server == self._destination, ~outbox.c.sent)
        return len(self.database.read(query))

    def _send_all_of(self, owner: str, killed: bool = False) -> bool:
        due = select(outbox.c.id).where(outbox.c.owner == owner).order_by(outbox.c.id)
        for (row_id,) in self.database.read(due if killed else due.where(~outbox.c.sent)):
            this_row = outbox.c.id == row_id
            run = RunRecord.model_validate(self.database.read(select(outbox.c.run).where(this_row))[0].run)
            if killed and run.status == "RUNNING":
                run.status = "KILLED"
            try:
                self.server.send(run)
            except TrackingDown as down:
                if not self.met_an_outage:
                    say(f"MLflow at {self.server.name} cannot be reached ({down}). Runs are kept.", "yellow")
                self.met_an_outage, self._retry_at = True, time.monotonic() + _RETRY_AFTER_S
                return False
            stays = run.status == "RUNNING"
            self.database.write(
                (update(outbox).values(sent=True) if stays else delete(outbox)).where(this_row)
            )
        return True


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

    def fail(self, reason: str, pruned: bool = False) -> None:
        self.tag("pruned" if pruned else "failure", reason)
        self._ending = "KILLED" if pruned else "FAILED"

    def attach(self, file: Path) -> None:
        self._run.artifacts.append(self._box.server.within_home(file))


@contextmanager
def tracked_run(
    box: Outbox, name: str, tags: Mapping[str, Any], params: Mapping[str, Any], parent: str | None = None
) -> Iterator[TrackedRun]:
    """A command's own run. Its children inherit its tags."""
    with box.database.lock(f"runs-{box.owner}"):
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
                    say(f"{waiting} runs wait for MLflow. The next command or `servetune sync` sends them.")
