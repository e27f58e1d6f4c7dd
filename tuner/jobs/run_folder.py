"""A run's folder. What an earlier run left in it is never overwritten."""

import json
import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import check_writable, write
from servetune.tuner.stores.results import RESULT_FILE, SWEEP_FILE

_STUDY_FILE = "study.json"  # names the study that may write here again
_SWEEP_FILES = (SWEEP_FILE, "report.html", "report.md", "report.csv")
_RUN_FILES = (
    *_SWEEP_FILES,
    RESULT_FILE,
    "outputs.jsonl",
    "best.yaml",
    "as-run.yaml",
    "side-*.yaml",
    "tiles.json",
    "pareto-*",
    "reference.json",
    "junit.xml",
    "head",
    "head-kv*",
)


def check_unused(out: Path, sweep: bool = False, resuming: bool = False, also: Sequence[str] = ()) -> None:
    """With `resuming`, a study's folder passes, until `claim` knows which study this is."""
    check_writable("out", out)
    resumes_a_sweep = sweep and resuming and any(out.glob(f"[0-9]*/{_STUDY_FILE}"))
    for folder in (out, *(out.glob("[0-9]*") if sweep else ())):
        if not (resuming and (folder / _STUDY_FILE).exists()):
            names = (
                n
                for n in (*_RUN_FILES, *also)
                if not (resumes_a_sweep and folder == out and n in _SWEEP_FILES)
            )
            for file in (file for name in names for file in folder.glob(name)):
                raise BadInput(
                    f"out: {file} is from an earlier run. Choose another out, or move that run away."
                )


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
    for name in (RESULT_FILE, "best.yaml", "tiles.json", "pareto-*"):
        for file in out.glob(name):
            file.unlink()


def new_run_folder(home: object, command: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{command.replace(' ', '-')}-{secrets.token_hex(2)}"
    return Path(str(home), "runs", name)
