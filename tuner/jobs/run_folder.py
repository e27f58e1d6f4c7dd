"""A run's folder. What an earlier run left in it is never overwritten."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import read_text

RESULT_FILE, RESULT_FORMAT = "result.json", 1
SWEEP_FILE, SWEEP_FORMAT = "sweep.json", 1
_STUDY_FILE = "study.json"  # names the study that may write here again
_SWEEP_FILES = (SWEEP_FILE, "report.html", "report.md", "report.csv")
_RUN_FILES = (
    *_SWEEP_FILES,
    RESULT_FILE,
    "outputs.jsonl",
    "best.yaml",
    "tiles.json",
    "pareto-*",
    "reference.json",
    "junit.xml",
    "head",
    "head-kv*",
)


def check_writable(key: str, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise BadInput(f"{key}: {existing} is not a folder that can be written to. Choose another {key}.")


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


def write(file: Path, text: str) -> Path:
    """Readers see the whole file or none of it."""
    unfinished = file.with_name(f".{file.name}.new")
    unfinished.write_text(text, encoding="utf-8", newline="")
    return unfinished.replace(file)


def write_json(file: Path, content: Any) -> Path:
    return write(file, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_all(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    return [write(folder / name, text) for name, text in texts.items()]


def read_result(folder: Path, key: str) -> dict[str, Any]:
    """`key` is the config's name for the folder."""
    if not (folder / RESULT_FILE).exists():
        raise BadInput(f"{key}: {folder} has no {RESULT_FILE}. Name the folder of a finished run.")
    return _read_stored(folder / RESULT_FILE, RESULT_FORMAT, key)


def read_sweep(folder: Path, key: str) -> dict[str, Any]:
    """sweep.json, with each job's `result` added: None if it has none."""
    sweep = _read_stored(folder / SWEEP_FILE, SWEEP_FORMAT, key)
    for job in sweep["jobs"]:
        own = folder / job["folder"]
        job["result"] = read_result(own, key) if (own / RESULT_FILE).exists() else None
    return sweep


def _read_stored(file: Path, known_format: int, key: str) -> dict[str, Any]:
    try:
        stored = json.loads(read_text(file, key))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{key}: {file} is not JSON ({error}). Restore it, or run it again.") from None
    if not isinstance(stored, dict) or stored.get("format") != known_format:
        raise BadInput(f"{key}: {file} is not of format {known_format}. Use the servetune that wrote it.")
    return stored
