"""A run's folder. What an earlier run left in it is never overwritten."""

import json
import os
from pathlib import Path
from typing import Any

from servetune.runtime.errors import BadInput

RESULT_FORMAT = 1
_STUDY_FILE = "study.json"  # names the study that may write here again
_RUN_FILES = (
    "result.json",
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


def check_unused(out: Path, sweep: bool = False, resuming: bool = False) -> None:
    """With `resuming`, a study's folder passes, until `claim` knows which study this is."""
    check_writable("out", out)
    for folder in (out, *(out.glob("[0-9]*") if sweep else ())):
        if not (resuming and (folder / _STUDY_FILE).exists()):
            for file in (file for name in _RUN_FILES for file in folder.glob(name)):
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
    for name in ("result.json", "best.yaml", "tiles.json", "pareto-*"):
        for file in out.glob(name):
            file.unlink()


def write(file: Path, text: str) -> Path:
    """Readers see the whole file or none of it."""
    unfinished = file.with_name(f".{file.name}.new")
    unfinished.write_text(text, encoding="utf-8")
    return unfinished.replace(file)


def write_json(file: Path, content: Any) -> Path:
    return write(file, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
