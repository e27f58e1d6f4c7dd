"""How far a sweep has come. This lies in the sweep's folder until the sweep has finished.

Each job writes a file of its own, since a launcher may run the jobs anywhere, and lose their results.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import read_text, write
from servetune.tuner.trials.results.base import Stored
from servetune.tuner.trials.results.sweep import SWEEP_FORMAT, SweepJob, SweepResult

_FOLDER, _PLAN_FILE = ".unfinished-sweep", "plan.json"

_Record = TypeVar("_Record", bound=Stored)


class PlannedJob(Stored):
    label: str
    config: str  # its identity
    files: dict[str, str]  # by key, the digest of each file of prompts or questions


class SweepPlan(Stored):
    format: Literal[1] = 1
    command: str
    jobs: list[PlannedJob]

    def has_the_jobs_of(self, other: "SweepPlan") -> bool:
        ours, theirs = ([job.config for job in plan.jobs] for plan in (self, other))
        return (self.command, ours) == (other.command, theirs)


class JobState(Stored):
    exit_code: int
    ended: bool = True  # or else it still runs, or was cut off


@dataclass(frozen=True)
class SweepProgress:
    out: Path

    def plan(self) -> SweepPlan | None:
        """None unless the folder holds an unfinished sweep."""
        return self._read(_PLAN_FILE, SweepPlan)

    def begin(self, plan: SweepPlan, resuming: bool) -> None:
        if not resuming:
            self.remove()
        (self.out / _FOLDER).mkdir(exist_ok=True)
        write(self.out / _FOLDER / _PLAN_FILE, plan.model_dump_json())

    def state_of(self, job: int) -> JobState | None:
        """None if it has not started."""
        return self._read(f"{job}.json", JobState)

    def record(self, job: int, state: JobState) -> None:
        if (self.out / _FOLDER).exists():  # a job may have been queued for longer than its sweep lasted
            write(self.out / _FOLDER / f"{job}.json", state.model_dump_json())

    def so_far(self) -> SweepResult | None:
        """What sweep.json would hold, which a killed sweep has not written."""
        plan, jobs = self.plan(), []
        for number, job in enumerate(plan.jobs if plan else ()):
            state = self.state_of(number)
            jobs.append(
                SweepJob(folder=str(number), label=job.label, exit_code=state.exit_code if state else None)
            )
        return SweepResult(format=SWEEP_FORMAT, command=plan.command, jobs=jobs) if plan else None

    def remove(self) -> None:
        (self.out / _FOLDER / _PLAN_FILE).unlink(missing_ok=True)  # first: the rest means nothing without it
        shutil.rmtree(self.out / _FOLDER, ignore_errors=True)

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        file = self.out / _FOLDER / name
        try:
            return kind.model_validate_json(read_text(file, "out")) if file.exists() else None
        except ValidationError:
            raise BadInput(
                f"out: {file} is damaged, or from a newer servetune. Choose another out."
            ) from None
