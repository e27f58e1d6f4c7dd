"""A run's folder. What an earlier run left in it is never overwritten."""

import json
import secrets
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import check_writable, write
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.stores.results import OUTPUTS_FILE, REQUEST_TIMES_FILE, RESULT_FILE, SWEEP_FILE
from servetune.tuner.stores.sweep_progress import SweepProgress

_STUDY_FILE = "study.json"  # names the study that may write here again
_SWEEP_FILES = (SWEEP_FILE, "report.html", "report.md", "report.csv")
_RUN_FILES = (
    *_SWEEP_FILES,
    RESULT_FILE,
    OUTPUTS_FILE,
    REQUEST_TIMES_FILE,
    "eval-replies.jsonl",
    "best.yaml",
    "as-run.yaml",
    "side-*.yaml",
    "tiles.json",
    "pareto-*",
    "reference.json",
    "junit.xml",
    "head",
    "head-kv*",
    "held-out.jsonl",
)
_EXPORT_FILES = ("launch.sh", "provenance.json", *(f"{name}*.yaml" for name in EXPORTERS))


def check_unused(out: Path, sweep: bool = False, resuming: bool = False, also: Sequence[str] = ()) -> None:
    """With `resuming`, a study's folder passes, until `claim` knows which study this is."""
    check_writable("out", out)
    is_unfinished = SweepProgress(out).plan() is not None
    job_folders = sorted(out.glob("[0-9]*")) if sweep or is_unfinished else []
    resumes_jobs = sweep and resuming and any(map(holds_a_study, job_folders))
    own_names = [name for name in (*_RUN_FILES, *also) if not (resumes_jobs and name in _SWEEP_FILES)]
    earlier = [] if resuming and not sweep and holds_a_study(out) else _files_in(out, own_names)
    for folder in job_folders:
        if not (resumes_jobs and holds_a_study(folder)):
            earlier += _files_in(folder, (*_RUN_FILES, *_EXPORT_FILES))
    if earlier:
        resume = " Only the command that began its unfinished sweep resumes it." if is_unfinished else ""
        raise BadInput(
            f"out: {earlier[0]} is from an earlier run.{resume} Choose another out, or move that run away."
        )


def holds_a_study(out: Path) -> bool:
    """One that may write here again: an unfinished one, or one with a name."""
    return (out / _STUDY_FILE).exists()


def claim(out: Path, study: str) -> None:
    marker, content = out / _STUDY_FILE, json.dumps({"format": 1, "study": study})
    if not (marker.is_file() and marker.read_bytes() == content.encode()):
        check_unused(out)
        out.mkdir(parents=True, exist_ok=True)
        write(marker, content)


def release(out: Path) -> None:
    (out / _STUDY_FILE).unlink()


def clear(out: Path) -> None:
    """Removes the configs that this study wrote before it was resumed, which may no longer hold."""
    for file in _files_in(out, (RESULT_FILE, "best.yaml", "tiles.json", "pareto-*")):
        file.unlink()


def clear_an_attempt(out: Path) -> None:
    """Removes what a sweep's job wrote before it failed or was cut off. A study goes on from there."""
    for file in [] if holds_a_study(out) else _files_in(out, (*_RUN_FILES, *_EXPORT_FILES)):
        if file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink()


def clear_an_empty_sweep(out: Path) -> None:
    """Removes what Hydra wrote for jobs that were all refused."""
    for folder in out.glob("[0-9]*/"):
        if not any(folder.iterdir()):
            folder.rmdir()
    if not any(out.glob("[0-9]*")):
        (out / "multirun.yaml").unlink(missing_ok=True)


def runs_folder(home: object) -> Path:
    return Path(str(home), "runs")


def new_run_folder(home: object, command: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{command.replace(' ', '-')}-{secrets.token_hex(2)}"
    return runs_folder(home) / name


def _files_in(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]
