"""A run's folder. What an earlier run left in it is never overwritten."""

import json
import os
from pathlib import Path
from typing import Any

from servetune.runtime.errors import BadInput

RESULT_FORMAT = 1
_RUN_FILES = (
    "result.json",
    "outputs.jsonl",
    "best.yaml",
    "tiles.json",
    "reference.json",
    "junit.xml",
    "head",
    "head-kv*",
)


def check_writable(key: str, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise BadInput(f"{key}: {existing} is not a folder that can be written to. Choose another {key}.")


def check_unused(out: Path, sweep: bool = False) -> None:
    check_writable("out", out)
    for name in _RUN_FILES:
        for file in (*out.glob(name), *(out.glob(f"[0-9]*/{name}") if sweep else ())):
            raise BadInput(f"out: {file} is from an earlier run. Choose another out, or move that run away.")


def write(file: Path, text: str) -> Path:
    """Readers see the whole file or none of it."""
    unfinished = file.with_name(f".{file.name}.new")
    unfinished.write_text(text, encoding="utf-8")
    return unfinished.replace(file)


def write_json(file: Path, content: Any) -> Path:
    return write(file, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
