"""The SQLite files under `home`."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from sqlalchemy import URL

from servetune.tuner.base.disk import writing


def sqlite_url(file: Path) -> str:
    return URL.create("sqlite", database=str(file)).render_as_string()


def create_once(file: Path, create_schema: Callable[[str], object]) -> str:
    """Returns the store's URL. Schema creation is neither atomic nor safe from a second process, so
    it happens under a lock and under another name."""
    with writing(file), FileLock(f"{file}.lock"):
        if not file.exists():
            unfinished = file.with_suffix(".new")
            for leftover in file.parent.glob(f"{unfinished.name}*"):
                leftover.unlink()
            create_schema(sqlite_url(unfinished))
            unfinished.rename(file)
    return sqlite_url(file)
