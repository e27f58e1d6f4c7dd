"""The page of one run, of whichever command."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from servetune.dashboards.base.page import Findings, Page
from servetune.dashboards.pages import benchmarks, capacity, compare, diagnose, measure, trend
from servetune.dashboards.pages.tune import findings as tune
from servetune.dashboards.pages.tune import trials as tune_trials
from servetune.dashboards.sections.arms import Arm
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.benchmarks import EngineBenchResult, GemmBenchResult, TrainingResult
from servetune.tuner.trials.results.capacity import CapacityResult
from servetune.tuner.trials.results.serving import CompareResult, DiagnoseResult, ServingResult
from servetune.tuner.trials.results.trend import TrendResult
from servetune.tuner.trials.results.tuning import TuneResult

_SHORT_ID = 8


@dataclass(frozen=True)
class Kind:
    findings: Callable[[Any, Path], Findings]
    own_arm: Callable[[Any], Arm] = measure.own_arm  # its row in a sweep's table


KINDS: dict[type[Result], Kind] = {
    ServingResult: Kind(measure.findings),
    CapacityResult: Kind(capacity.findings),
    TuneResult: Kind(tune.findings, tune_trials.own_arm),
    DiagnoseResult: Kind(diagnose.findings, diagnose.own_arm),
    CompareResult: Kind(compare.findings, compare.own_arm),
    TrendResult: Kind(trend.findings),
    TrainingResult: Kind(benchmarks.train_draft),
    GemmBenchResult: Kind(benchmarks.bench_gemm),
    EngineBenchResult: Kind(benchmarks.bench_engine),
}


def page_of(result: Result, folder: Path) -> Page:
    """`folder` is where the result lies now."""
    warnings, caveats = list(dict.fromkeys(warning.text for warning in result.warnings)), _caveats(result)
    study = [f"study {result.study.name}"] if isinstance(result, TuneResult) else []
    record = result.model_dump(mode="json", include={"environment", "config"})
    return Page(
        title_of(f"servetune {result.command}", folder, result.finished_at, result.mlflow_run_id),
        identity_of(folder, result.finished_at, result.mlflow_run_id, study),
        warnings,
        caveats,
        KINDS[type(result)].findings(result, folder),
        [note for note in result.notes if note not in (*warnings, *caveats, _fault_note(result))],
        yaml.safe_dump(
            {key: record[key] for key in ("environment", "config")}, sort_keys=False, allow_unicode=True
        ),
    )


def title_of(command: str, folder: Path, finished_at: datetime | None, run_id: str | None) -> str:
    mark = f"run {run_id[:_SHORT_ID]}" if run_id else finished_at and f"{finished_at:%Y-%m-%d %H:%M:%S}"
    return f"{command}: {folder.name} ({mark})" if mark else f"{command}: {folder.name}"


def identity_of(folder: Path, finished_at: datetime | None, run_id: str | None, more: list[str]) -> list[str]:
    date = f"{finished_at:%Y-%m-%d %H:%M:%S %z}" if finished_at else "date not recorded"
    return [date, *more, f"MLflow run {run_id}" if run_id else "no MLflow run id", str(folder)]


def _fault_note(result: Result) -> str:
    return f"fault={result.environment.fault} is injected. These figures show a deliberate defect."


def _caveats(result: Result) -> list[str]:
    environment, caveats = result.environment, []
    is_compared = isinstance(result, CompareResult) and result.config.compare.key == "fault"
    if environment.fault and not is_compared:  # there, each side's row says so
        caveats.append(f"Injected fault: {environment.fault}. These figures show a deliberate defect.")
    if environment.caveat:
        caveats.append(environment.caveat)
    if environment.weights == "random" and not isinstance(result, GemmBenchResult):
        caveats.append("The weights are random. Only the timings mean anything.")
    return caveats
