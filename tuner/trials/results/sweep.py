"""sweep.json, which ties a sweep's jobs together."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from servetune.tuner.trials.results.base import Result, Stored

SWEEP_FORMAT: Literal[1] = 1


class SweepJob(Stored):
    folder: str = Field(pattern=r"^[0-9]+$")
    label: str  # the overrides that set it apart
    exit_code: int | None  # None if it never ran
    result: Result | None = Field(default=None, exclude=True)  # from its own folder, if it has one


class SweepResult(Stored):
    format: Literal[1]
    command: str
    jobs: list[SweepJob]
    mlflow_run_id: str | None = None
    finished_at: datetime | None = None
