"""Each run is stored here before it goes to MLflow, so that neither a kill nor an outage loses one."""

import math
import secrets
import shlex
import time
from collections import Counter
from pathlib import Path

from sqlalchemy import delete, func, insert, select, update

from servetune.tuner.base.console import say
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import outbox
from servetune.tuner.tracking.mlflow_server import RunRecord, TrackingServer
from servetune.tuner.tracking.refusals import RunRefused, TrackingDown

_RETRY_AFTER_S = 60
_HOME, _SET_ASIDE = "home", "set aside"  # in place of a server's name


class Outbox:
    """A command owns its runs while it lives. After that, the next command that can send them does."""

    def __init__(self, database: Database, server: TrackingServer) -> None:
        self.database, self.server = database, server
        # Both files of a home move with it, so one cannot name the other by its path.
        self._destination = _HOME if database.is_in_home and server.is_in_home else server.name
        self.owner = secrets.token_hex(16)
        self.met_an_outage = False
        self.sent = self.set_aside = 0  # runs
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

    def waiting_elsewhere(self) -> Counter[str]:
        """For each other destination, the runs of commands that have ended."""
        columns = outbox.c.server, outbox.c.owner
        others = select(*columns, func.count().label("runs")).where(
            outbox.c.server.not_in([self._destination, _SET_ASIDE])
        )
        waiting: Counter[str] = Counter()
        for row in self.database.read(others.group_by(*columns).order_by(*columns)):
            with self.database.lock(f"runs-{row.owner}") as has_ended:
                if has_ended:
                    waiting[row.server] += row.runs
        return waiting

    def sync_command(self, destination: str | None = None) -> str:
        """The one that sends the runs for a destination, by default this one's. It holds no credentials."""
        destination = destination or self._destination
        is_a_file = Path(destination).is_absolute()
        words = [f"home={Path(destination).parent if is_a_file else self.server.home}"]
        if not (is_a_file or destination == _HOME):
            words.append(f"tracking.uri={destination}")
        if self.database.public_url:
            words.append(f"search.storage={self.database.public_url}")
        return shlex.join(["servetune", "sync", *words])

    def _send_all_of(self, owner: str, killed: bool = False) -> bool:
        its_runs = outbox.c.owner == owner, outbox.c.server == self._destination
        due = select(outbox.c.id).where(*its_runs).order_by(outbox.c.id)
        for (row_id,) in self.database.read(due if killed else due.where(~outbox.c.sent)):
            this_row = outbox.c.id == row_id
            run = RunRecord.model_validate(self.database.read(select(outbox.c.run).where(this_row))[0].run)
            if killed and run.status == "RUNNING":
                run.status = "KILLED"
            try:
                self.server.send(run)
            except RunRefused as refusal:
                say(
                    f"MLflow at {self.server.name} refused the run {run.name!r} ({refusal}). "
                    "It is set aside, and its folder keeps its files.",
                    "yellow",
                )
                self.database.write(update(outbox).values(server=_SET_ASIDE).where(this_row))
                self.set_aside += 1
                continue
            except TrackingDown as down:
                if not self.met_an_outage:
                    say(f"MLflow at {self.server.name} {down} Runs are kept.", "yellow")
                self.met_an_outage, self._retry_at = True, time.monotonic() + _RETRY_AFTER_S
                return False
            self.sent += 1
            stays = run.status == "RUNNING"
            self.database.write(
                (update(outbox).values(sent=True) if stays else delete(outbox)).where(this_row)
            )
        return True
