"""Each run is stored here before it goes to MLflow, so that neither a kill nor an outage loses one."""

import math
import secrets
import time

from sqlalchemy import delete, func, insert, select, update

from servetune.tuner.base.console import say
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import outbox
from servetune.tuner.tracking.mlflow_server import RunRecord, TrackingDown, TrackingServer

_RETRY_AFTER_S = 60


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
