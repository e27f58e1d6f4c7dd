"""Reading a file that the config names, and writing one so that no reader sees half of it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.disk import writing

MAX_FILE_BYTES = 1 << 30


@contextmanager
def reading(path: Path, key: str) -> Iterator[None]:
    """Explains what goes wrong with the file at `key`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{key}: {path} is over {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
        yield
    except OSError as error:
        raise BadInput(f"{key}: {path} cannot be read ({error.strerror or error}). Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{key}: {path} is not UTF-8. Save it as UTF-8.") from None


def read_text(path: Path, key: str) -> str:
    with reading(path, key):
        return path.read_text(encoding="utf-8-sig")


def absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def check_writable(key: str, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise BadInput(f"{key}: {existing} is not a folder that can be written to. Choose another {key}.")


def write(file: Path, text: str) -> Path:
    """Readers see the whole file or none of it."""
    unfinished = file.with_name(f".{file.name}.new")
    try:
        with writing(file):
            unfinished.write_text(text, encoding="utf-8", newline="")
            return unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(file: Path, content: Any) -> Path:
    return write(file, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_all(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    return [write(folder / name, text) for name, text in texts.items()]


def write_rows(file: Path, rows: Iterable[object]) -> Path:
    return write(file, "".join(f"{json.dumps(row)}\n" for row in rows))
