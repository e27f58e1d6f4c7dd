"""The study store: `home/studies.db`, or the PostgreSQL database at search.storage."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.util import CommandError
from filelock import FileLock, Timeout
from sqlalchemy import Connection, Executable, Row, create_engine, func, select
from sqlalchemy.exc import SQLAlchemyError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import redacted, scrubbed
from servetune.tuner.stores.optuna_storage import OptunaStorage
from servetune.tuner.stores.sqlite import create_once
from servetune.tuner.trials.failure import RunFailed

VERSION_TABLE = "servetune_version"


def store_file(home: Path) -> Path:
    return home / "studies.db"


class Database:
    """One thread uses it at a time."""

    def __init__(self, home: Path, url: str | None = None) -> None:
        self._home, self._url = home, url and re.sub("^postgres:", "postgresql:", url)
        self._name = f"search.storage: {redacted(url)}" if url else f"home: {store_file(home)}"
        self.is_in_home = not url
        self._open: Connection | None = None
        try:
            self._connect()
        except ImportError as error:
            mend = f"It needs the package {error.name}, which servetune's `postgres` extra installs."
            raise BadInput(f"{self._name} cannot be opened. {mend}") from None
        except CommandError:
            raise BadInput(f"{self._name} was written by a newer servetune. Use that version.") from None
        except (SQLAlchemyError, RuntimeError) as error:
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
        with self.lock("schema", wait=True):
            self.optuna = OptunaStorage(url, options)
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
            with self._engine.begin() as self._open:
                yield self._open
        except SQLAlchemyError as error:
            raise RunFailed(
                f"{self._name} failed ({self._cause(error)}). The same command resumes."
            ) from None
        finally:
            self._open = None

    def read(self, query: Executable) -> list[Row[Any]]:
        with self.transaction() as connection:
            return list(connection.execute(query))

    def write(self, statement: Executable) -> int:
        """Returns how many rows it changed."""
        with self.transaction() as connection:
            return connection.execute(statement).rowcount

    @contextmanager
    def lock(self, name: str, wait: bool = False) -> Iterator[bool]:
        """Yields whether it was free. However its holder ends, the lock is released."""
        with ExitStack() as held:
            if self._url:
                number = int.from_bytes(hashlib.sha256(f"servetune {name}".encode()).digest()[:7])
                connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
                held.callback(connection.close)
                held.callback(connection.invalidate)  # ends the session, whose lock it is
                take = func.pg_advisory_lock if wait else func.pg_try_advisory_lock
                taken = connection.scalar(select(take(number))) is not False
            else:
                try:
                    held.enter_context(FileLock(self._home / "locks" / name, timeout=-1 if wait else 0))
                    taken = True
                except Timeout:
                    taken = False
            yield taken

    def _cause(self, error: Exception) -> str:
        return scrubbed(getattr(error, "orig", error), self._url or "")
