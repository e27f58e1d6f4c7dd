"""result.json and sweep.json: the one place that writes and reads them."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import read_text, write_json
from servetune.tuner.base.text import first_problem
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.sweep_progress import SweepProgress
from servetune.tuner.trials.results.base import RESULT_FORMAT, Result, Stored
from servetune.tuner.trials.results.benchmarks import EngineBenchResult, GemmBenchResult, TrainingResult
from servetune.tuner.trials.results.capacity import CapacityResult
from servetune.tuner.trials.results.serving import CompareResult, DiagnoseResult, ServingResult
from servetune.tuner.trials.results.sweep import SWEEP_FORMAT, SweepResult
from servetune.tuner.trials.results.trend import TrendResult
from servetune.tuner.trials.results.tuning import TuneResult

RESULT_FILE, SWEEP_FILE = "result.json", "sweep.json"
OUTPUTS_FILE, REQUEST_TIMES_FILE = "outputs.jsonl", "request-times.jsonl"
_RESULT_TYPES: dict[str, type[Result]] = {
    "measure": ServingResult,
    "capacity": CapacityResult,
    "tune": TuneResult,
    "diagnose": DiagnoseResult,
    "compare": CompareResult,
    "trend": TrendResult,
    "train-draft": TrainingResult,
    "bench gemm": GemmBenchResult,
    "bench engine": EngineBenchResult,
}

_Kind = TypeVar("_Kind", bound=Stored)


def write_result(folder: Path, result: Result) -> Path:
    return write_json(folder / RESULT_FILE, result.plain())


def write_sweep(folder: Path, sweep: SweepResult) -> Path:
    return write_json(folder / SWEEP_FILE, sweep.plain())


def read_result(folder: Path, key: str, defaults: Config) -> Result:
    """`key` is the config's name for the folder. `defaults` fill the keys that are newer than the run."""
    stored = plain_result(folder, key)
    if isinstance(stored.get("config"), dict):
        stored["config"] = defaults.filling_in(stored["config"])
    return _validated(_RESULT_TYPES.get(str(stored.get("command")), Result), stored, folder, key)


def plain_result(folder: Path, key: str) -> dict[str, Any]:
    if not (folder / RESULT_FILE).exists():
        raise BadInput(f"{key}: {folder} has no {RESULT_FILE}. Name the folder of a finished run.")
    return _read_json(folder / RESULT_FILE, RESULT_FORMAT, key)


def holds_a_sweep(folder: Path) -> bool:
    """A finished one or not."""
    return (folder / SWEEP_FILE).exists() or SweepProgress(folder).plan() is not None


def read_sweep(folder: Path, key: str, defaults: Config) -> SweepResult:
    """With the result of each job that has one."""
    sweep = plain_sweep(folder, key)
    jobs = [
        job.model_copy(update={"result": read_result(folder / job.folder, key, defaults)})
        if (folder / job.folder / RESULT_FILE).exists()
        else job
        for job in sweep.jobs
    ]
    return sweep.model_copy(update={"jobs": jobs})


def plain_sweep(folder: Path, key: str) -> SweepResult:
    so_far = SweepProgress(folder).so_far()
    if so_far and not (folder / SWEEP_FILE).exists():
        return so_far
    sweep = _validated(SweepResult, _read_json(folder / SWEEP_FILE, SWEEP_FORMAT, key), folder, key)
    return sweep.model_copy(update={"jobs": (so_far or sweep).jobs})


def _read_json(file: Path, known_format: int, key: str) -> dict[str, Any]:
    try:
        stored = json.loads(read_text(file, key))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{key}: {file} is not JSON ({error}). Restore it, or run it again.") from None
    if not isinstance(stored, dict) or stored.get("format") != known_format:
        raise BadInput(f"{key}: {file} is not of format {known_format}. Use the servetune that wrote it.")
    return stored


def _validated(kind: type[_Kind], stored: dict[str, Any], folder: Path, key: str) -> _Kind:
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        raise BadInput(
            f"{key}: {folder} holds a result that is not whole ({first_problem(error)}). Run it again."
        ) from None
