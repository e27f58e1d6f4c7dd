"""A lock in PostgreSQL. It lasts as long as its connection, which a restart of the server ends."""

import hashlib

from sqlalchemy import Connection, Engine, func, select
from sqlalchemy.exc import DBAPIError


class AdvisoryLock:
    def __init__(self, engine: Engine, name: str, wait: bool) -> None:
        self._engine = engine
        self._number = int.from_bytes(hashlib.sha256(f"servetune {name}".encode()).digest()[:7])
        self._wait = wait
        self._connection: Connection | None = None

    def take(self) -> bool:
        """Returns whether it was free."""
        self.release()
        self._connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        take = func.pg_advisory_lock if self._wait else func.pg_try_advisory_lock
        try:
            return self._connection.scalar(select(take(self._number))) is not False
        except BaseException:
            self.release()
            raise

    def is_held(self) -> bool:
        try:
            return bool(self._connection and self._connection.scalar(select(1)))
        except DBAPIError:
            self.release()
            return False

    def release(self) -> None:
        if self._connection:
            self._connection.invalidate()  # ends the session, whose lock it is
            self._connection.close()
            self._connection = None
