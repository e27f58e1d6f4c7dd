"""A disk, a quota or a limit on file size that leaves no room, as one error that names the file."""

import errno
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servetune.tuner.base.causes import causes

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")  # safetensors and the hub's downloader give only text


class DiskFull(Exception):
    """It ends the command. It is no fault of the input, nor of the trial that met it."""


def full_disk_behind(error: BaseException, file: Path | None = None) -> DiskFull | None:
    """The first write that found no room. `file` is the one that was being written, if that is known."""
    earliest_first = list(causes(error))[::-1]
    if explained := [cause for cause in earliest_first if isinstance(cause, DiskFull)]:
        return explained[0]
    for cause in earliest_first:
        if reason := _why_no_room(cause):
            name = file or getattr(cause, "filename", None) or "A file"
            return DiskFull(f"{name} cannot be written ({reason}). Make room, and run the command again.")
    return None


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if full := full_disk_behind(error, file):
            raise full from None
        raise


def _why_no_room(error: BaseException) -> str | None:
    if isinstance(error, sqlite3.OperationalError):
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_IOERR_WRITE:  # SQLite tells only ENOSPC apart
            return f"{error}, as from a full quota or a file too large"
        return str(error) if code == sqlite3.SQLITE_FULL else None
    if type(error).__module__.startswith("servetune."):  # it may quote a server, whose disk is not ours
        return None
    in_text = _RUST_ERRNO.search(str(error))
    number = getattr(error, "errno", None) or (int(in_text[1]) if in_text else 0)
    return os.strerror(number) if number in _NO_ROOM else None
