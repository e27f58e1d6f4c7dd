"""A study, and everything that it has measured. Resuming is running again with these at hand."""

import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Row, insert, select, update

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.tuner.stores import format_1
from servetune.tuner.stores.conditions import Conditions
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.steps import StoredTrial, StudyStep
from servetune.tuner.stores.tables import outcomes, studies
from servetune.tuner.trials.trial import Trial

STUDY_FORMAT = 2
_CONDITIONS, _STORED_TRIAL = TypeAdapter(Conditions), TypeAdapter(StoredTrial)
_MOST_SHOWN = 6

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class StudyRecord:
    database: Database
    id: str
    name: str | None
    resumed: bool
    default: Trial
    began: Conditions
    measured_with: Mapping[str, Any]  # now
    format: int = STUDY_FORMAT  # that it began in

    @property
    def title(self) -> str:
        return self.name or self.id

    @property
    def runs_its_first_code(self) -> bool:
        return self.measured_with == self.began.measured_with

    def get(self, step: StudyStep, kind: TypeAdapter[_Value]) -> _Value | None:
        """None also for what is stale."""
        keys = [step.key(self.default, self.measured_with)]
        if self.format == 1 and self.runs_its_first_code:
            keys.append(format_1.key_of(step))
        return self._read(outcomes.c.key.in_(keys), kind)

    def put(self, step: StudyStep, kind: TypeAdapter[_Value], value: _Value) -> None:
        self.database.write(
            insert(outcomes).values(
                study=self.id,
                key=step.key(self.default, self.measured_with),
                zipped_json=zlib.compress(kind.dump_json(value), 1),
                measured_with=self.measured_with,
            )
        )

    def get_trial(self, trial: Trial) -> StoredTrial | None:
        return self.get(StudyStep("trial", (trial,)), _STORED_TRIAL)

    def put_trial(self, trial: Trial, stored: StoredTrial) -> None:
        self.put(StudyStep("trial", (trial,)), _STORED_TRIAL, stored)

    def trials(self) -> Iterator[tuple[StoredTrial, list[str]]]:
        """In the order measured. Each comes with what has changed since, which makes it stale."""
        columns = outcomes.c.id, outcomes.c.key, outcomes.c.measured_with
        query = select(*columns).where(outcomes.c.study == self.id).order_by(outcomes.c.id)
        for row in self.database.read(query):
            is_trial = row.key.startswith("trial/") if row.measured_with else format_1.is_trial(row.key)
            stored = self._read(outcomes.c.id == row.id, _STORED_TRIAL) if is_trial else None
            if stored:
                then, now = row.measured_with or self.began.measured_with, self.measured_with
                yield stored, [name for name in {**then, **now} if then.get(name) != now.get(name)]

    def count_starts(self, count: int) -> None:
        """Of a server."""
        for _ in range(count):
            self.put(StudyStep("start", turn=(self.starts(),)), TypeAdapter(bool), True)

    def starts(self) -> int:
        of_starts = outcomes.c.study == self.id, outcomes.c.key.startswith("start/")
        return len(self.database.read(select(outcomes.c.id).where(*of_starts)))

    def finish(self) -> None:
        self.database.write(update(studies).where(studies.c.id == self.id).values(finished=True))

    def _read(self, which: ColumnElement[bool], kind: TypeAdapter[_Value]) -> _Value | None:
        for row in self.database.read(select(outcomes).where(outcomes.c.study == self.id, which)):
            stored = zlib.decompress(row.zipped_json)
            return kind.validate_json(stored if row.measured_with else format_1.upgraded(row.key, stored))
        return None


def is_a_study_of_format_1(
    database: Database, name: str | None, settled: Callable[[str, str], Conditions]
) -> bool:
    """Whether the command would resume a study from before search.where existed.

    `settled` gives its conditions as format 1 reads them, for a type of device and a quantisation.
    """
    for row in database.read(select(studies).where(_resumable(name))):
        stored = row.conditions["settings"] if row.format > 1 else row.conditions
        if "search.where" not in stored:
            now = settled(stored["device"], stored["model.quantization"])
            if name or not now.changes_since(replace(now, settings=stored)):
                return True
    return False


def _resumable(name: str | None) -> ColumnElement[bool]:
    return studies.c.name == name if name else studies.c.name.is_(None) & ~studies.c.finished


def check_resumable(database: Database, name: str, now: Conditions, tiles: Tiles = ()) -> None:
    for row in database.read(select(studies).where(studies.c.name == name)):
        changes = now.changes_since(_conditions_of(row, now, tiles))
        if changes:
            more = f"; and {len(changes) - _MOST_SHOWN} more" if len(changes) > _MOST_SHOWN else ""
            raise BadInput(
                f"search.study: {name!r} cannot be resumed: {'; '.join(changes[:_MOST_SHOWN])}{more}. "
                "Undo that, or name another study."
            )


@contextmanager
def open_study(database: Database, default: Trial, now: Conditions) -> Iterator[StudyRecord]:
    """The one that search.study names. With no name, one that the same command left unfinished.

    If there is none, a new one.
    """
    with ExitStack() as locks:
        with database.lock("studies", wait=True):
            record = _resumed(database, default, now, locks) or _created(database, default, now, locks)
        yield record


def _resumed(database: Database, default: Trial, now: Conditions, locks: ExitStack) -> StudyRecord | None:
    name = default.config.search.study
    if name:
        check_resumable(database, name, now, default.tiles)
    for row in database.read(select(studies).where(_resumable(name))):
        began = _conditions_of(row, now, default.tiles)
        if not now.changes_since(began) and _claim(database, row.id, locks):
            return StudyRecord(database, row.id, name, True, default, began, now.measured_with, row.format)
        if name:
            raise BadInput(f"search.study: {name!r} is running in another process. Wait, or name another.")
    return None


def _created(database: Database, default: Trial, now: Conditions, locks: ExitStack) -> StudyRecord:
    study, name = secrets.token_hex(8), default.config.search.study
    _claim(database, study, locks)
    conditions = _CONDITIONS.dump_python(now, mode="json", exclude={"at_default"})
    row = {"id": study, "name": name, "conditions": conditions, "format": STUDY_FORMAT, "finished": False}
    database.write(insert(studies).values(row))
    return StudyRecord(database, study, name, False, default, now, now.measured_with)


def _conditions_of(row: Row[Any], now: Conditions, tiles: Tiles) -> Conditions:
    if row.format == 1:
        return format_1.conditions(row.conditions, now, tiles)
    return _CONDITIONS.validate_python(row.conditions)


def _claim(database: Database, study: str, locks: ExitStack) -> bool:
    with ExitStack() as attempt:
        if taken := attempt.enter_context(database.lock(f"study-{study}")):
            locks.push(attempt.pop_all())
    return taken
