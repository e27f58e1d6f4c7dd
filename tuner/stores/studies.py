"""A study's identity, and everything that it has measured. Resuming is running again with these at hand."""

import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import insert, select, update

from servetune.runtime.base.errors import BadInput
from servetune.tuner.cli.overrides import as_typed
from servetune.tuner.config.schema import Config, flatten
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import outcomes, studies
from servetune.tuner.traffic.workloads import digest
from servetune.tuner.trials.trial import Environment

_Value = TypeVar("_Value")

# These change how much is measured, or where it goes, but not what a measurement means.
_FREE_TO_CHANGE = (
    *("home", "out", "worker.timeout_s", "gates.record", "search.study", "search.storage"),
    *("search.trials", "search.timeout_s", "search.finalists", "search.confirm_repeats"),
)
_MOST_SHOWN = 6


def study_conditions(config: Config, environment: Environment) -> dict[str, Any]:
    """What must stay the same for a study to go on."""
    settings = {
        key: value for key, value in flatten(config.of_a_trial()).items() if key not in _FREE_TO_CHANGE
    }
    versions = {f"the {name} version": version for name, version in environment.versions.items()}
    return {"the device": environment.device, **settings, **versions}


@dataclass(frozen=True)
class Ledger:
    database: Database
    study: str
    name: str | None
    resumed: bool

    @property
    def title(self) -> str:
        return self.name or self.study

    def get(self, key: str, kind: TypeAdapter[_Value]) -> _Value | None:
        query = select(outcomes.c.zipped_json).where(outcomes.c.study == self.study, outcomes.c.key == key)
        rows = self.database.read(query)
        return kind.validate_json(zlib.decompress(rows[0].zipped_json)) if rows else None

    def put(self, key: str, kind: TypeAdapter[_Value], value: _Value) -> None:
        zipped = zlib.compress(kind.dump_json(value), 1)
        self.database.write(insert(outcomes).values(study=self.study, key=key, zipped_json=zipped))

    def keys(self) -> list[str]:
        """In the order measured."""
        query = select(outcomes.c.key).where(outcomes.c.study == self.study).order_by(outcomes.c.id)
        return [row.key for row in self.database.read(query)]

    def finish(self) -> None:
        self.database.write(update(studies).where(studies.c.id == self.study).values(finished=True))


def check_resumable(database: Database, name: str, conditions: Mapping[str, Any]) -> None:
    """A key that the stored study lacks is newer than it, and is not held against it."""
    for (stored,) in database.read(select(studies.c.conditions).where(studies.c.name == name)):
        differences = [
            f"{key} was {as_typed(stored[key])} and is now {as_typed(value)}"
            for key, value in conditions.items()
            if stored.get(key, value) != value
        ]
        if differences:
            more = f"; and {len(differences) - _MOST_SHOWN} more" * (len(differences) > _MOST_SHOWN)
            raise BadInput(
                f"search.study: {name!r} cannot be resumed: {'; '.join(differences[:_MOST_SHOWN])}{more}. "
                "Undo that, or name another study."
            )


@contextmanager
def open_ledger(database: Database, name: str | None, conditions: Mapping[str, Any]) -> Iterator[Ledger]:
    """The study of that name. With none, one that the same command left unfinished, or else a new one."""
    fingerprint = digest(conditions)
    unnamed = studies.c.name.is_(None) & (studies.c.conditions_digest == fingerprint) & ~studies.c.finished
    query = select(studies.c.id).where(studies.c.name == name if name else unnamed)
    with ExitStack() as locks:
        with database.lock("studies", wait=True):
            if name:
                check_resumable(database, name, conditions)
            known = [row.id for row in database.read(query)]
            study = next((study for study in known if _claim(database, study, locks)), None)
            if name and known and not study:
                raise BadInput(
                    f"search.study: {name!r} is running in another process. Wait, or name another."
                )
            if not (resumed := study is not None):
                _claim(database, study := secrets.token_hex(8), locks)
                row = {"name": name, "conditions": conditions, "conditions_digest": fingerprint}
                database.write(insert(studies).values(id=study, finished=False, **row))
        yield Ledger(database, str(study), name, resumed)


def _claim(database: Database, study: str, locks: ExitStack) -> bool:
    with ExitStack() as attempt:
        if taken := attempt.enter_context(database.lock(f"study-{study}")):
            locks.push(attempt.pop_all())
    return taken
