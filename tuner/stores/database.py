"""The study store: `home/studies.db`, or the PostgreSQL database at search.storage."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.util import CommandError
from filelock import FileLock, Timeout
from sqlalchemy import Connection, Executable, Row, create_engine
from sqlalchemy.exc import DBAPIError, IntegrityError, NoSuchModuleError, SQLAlchemyError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.causes import causes
from servetune.tuner.base.disk import writing
from servetune.tuner.base.urls import redacted, scrubbed
from servetune.tuner.stores.advisory_lock import AdvisoryLock
from servetune.tuner.stores.optuna_storage import OptunaFailed, OptunaStorage
from servetune.tuner.stores.sqlite import create_once
from servetune.tuner.trials.failure import RunFailed

VERSION_TABLE = "servetune_version"


def store_file(home: Path) -> Path:
    return home / "studies.db"


class Database:
    """One thread uses it at a time."""

    def __init__(self, home: Path, url: str | None = None) -> None:
        self._home, self._url = home, url and re.sub("^postgres:", "postgresql:", url)
        self.public_url = url and redacted(url)
        self._name = f"search.storage: {self.public_url}" if url else f"home: {store_file(home)}"
        self.is_in_home = not url
        self._open: Connection | None = None
        self._advisory_locks: set[AdvisoryLock] = set()
        try:
            with self._naming_the_file():
                self._connect()
        except (ImportError, NoSuchModuleError):
            mend = "It needs the package psycopg, which servetune's `postgres` extra installs."
            if not url:
                raise
            if driver := re.match(r"postgresql\+(?!psycopg:)(\w+)", url):
                mend = f"Its driver, {driver[1]}, is not installed. Start the URL with plain postgresql://."
            raise BadInput(f"{self._name} cannot be opened. {mend}") from None
        except CommandError:
            raise BadInput(f"{self._name} was written by a newer servetune. Use that version.") from None
        except (SQLAlchemyError, OptunaFailed, RuntimeError) as error:
            mend = "Check the server and the URL" if url else "Move it away, or choose another home"
            raise BadInput(f"{self._name} cannot be opened ({self._cause(error)}). {mend}.") from None

    def _connect(self) -> None:
        if self._url:
            url, waits = self._url, {"connect_timeout": 10}
        else:
            self._home.joinpath("locks").mkdir(parents=True, exist_ok=True)
            url, waits = (
                create_once(store_file(self._home), lambda new: OptunaStorage(new).close()),
                {"timeout": 60},
            )
        options: dict[str, Any] = {
            "connect_args": waits,
            "pool_pre_ping": bool(self._url),
            "hide_parameters": True,
        }
        self._engine = create_engine(url, **options)
        with ExitStack() as held:
            self._take("schema", True, held)
            self.optuna = OptunaStorage(url, options, self._under_our_locks)
            with self._engine.begin() as connection:
                if not self._url:  # Python's driver begins no transaction before CREATE TABLE
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                settings = AlembicConfig(
                    attributes={"connection": connection, "version_table": VERSION_TABLE}
                )
                folder = str(Path(__file__).with_name("migrations"))
                settings.set_main_option("script_location", folder.replace("%", "%%"))
                command.upgrade(settings, "head")

    def close(self) -> None:
        self.optuna.close()
        self._engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """One inside another joins it."""
        if self._open:
            yield self._open
            return
        try:
            with self._explaining(), self._engine.begin() as self._open:
                yield self._open
        finally:
            self._open = None

    def read(self, query: Executable) -> list[Row[Any]]:
        with self.transaction() as connection:
            return list(connection.execute(query))

    def write(self, statement: Executable) -> int:
        """Returns how many rows it changed."""
        with self._under_our_locks(), self.transaction() as connection:
            return connection.execute(statement).rowcount

    @contextmanager
    def lock(self, name: str, wait: bool = False) -> Iterator[bool]:
        """Yields whether it was free. However its holder ends, the lock is released."""
        with ExitStack() as held:
            with self._explaining():
                taken = self._take(name, wait, held)
            yield taken

    def _take(self, name: str, wait: bool, held: ExitStack) -> bool:
        if not self._url:
            try:
                held.enter_context(FileLock(self._home / "locks" / name, timeout=-1 if wait else 0))
            except Timeout:
                return False
            return True
        lock = AdvisoryLock(self._engine, name, wait)
        held.callback(lock.release)
        if taken := lock.take():
            self._advisory_locks.add(lock)
            held.callback(self._advisory_locks.discard, lock)
        return taken

    @contextmanager
    def _under_our_locks(self) -> Iterator[None]:
        """Other connections come back by themselves after an outage, and would hide that a lock is lost."""
        with self._explaining():
            for lock in list(self._advisory_locks):
                if not (lock.is_held() or lock.take()):
                    self._advisory_locks.remove(lock)  # the run's own end is still to be written
                    raise RunFailed(self._taken_over())
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self._naming_the_file():
                yield
        except (SQLAlchemyError, OptunaFailed) as error:
            if isinstance(error, IntegrityError) and self._advisory_locks:  # the other has ended since
                raise RunFailed(self._taken_over()) from None
            raise RunFailed(
                f"{self._name} failed ({self._cause(error)}). The same command resumes."
            ) from None

    def _naming_the_file(self) -> AbstractContextManager[None]:
        return nullcontext() if self._url else writing(store_file(self._home))

    def _taken_over(self) -> str:
        return (
            f"{self._name} lost its connection, and another command has taken this study since. "
            "The same command resumes, once that one has ended."
        )

    def _cause(self, error: Exception) -> str:
        """In the driver's words. Optuna's blame the data."""
        of_the_driver = (cause.orig for cause in causes(error) if isinstance(cause, DBAPIError))
        return scrubbed(next(of_the_driver, error), self._url or "")
