"""The result of `trend`. Its config, environment and metrics are those of the series' latest run."""

from datetime import datetime
from typing import Any, Literal

from servetune.tuner.trials.findings import Gain
from servetune.tuner.trials.results.base import Result, Stored

FEWEST_RUNS = 5  # that tell a change from noise


class SeriesRun(Stored):
    label: str | None
    finished_at: datetime
    folder: str
    mlflow_run_id: str | None
    failed_gates: list[str]


class MetricHistory(Stored):
    """Both lists have an item for each run, which is None if the run lacks the metric."""

    values: list[float | None]
    levels: list[float | None]  # without the noise
    noise: float | None  # the standard deviation of a value's log; None with too few runs


class Difference(Stored):
    run: int  # that first has `after`, as an index into the runs
    key: str
    before: Any
    after: Any


class Change(Stored):
    metric: str
    kind: Literal["step", "drift", "outlier"]
    run: int  # the first that shows it, as an index into the runs
    last_run: int
    size: Gain  # from before it to its last run
    is_worse: bool | None  # None if the metric has no better side
    differences: list[Difference]


class Trend(Stored):
    series: str
    runs: list[SeriesRun]
    history: dict[str, MetricHistory]
    changes: list[Change]

    def name_of(self, run: int) -> str:
        label = self.runs[run].label
        return f"run {run + 1}" + (f" ({label})" if label else "")


class TrendResult(Result):
    trend: Trend
