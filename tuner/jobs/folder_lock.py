"""One command at a time in a run's folder. However its holder ends, the lock is released."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.base.files import check_writable

# A file, since NFS would keep a lock on the folder itself to one machine.
_LOCK_FILE = ".servetune.lock"
_MOST_ATTEMPTS = 100
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderInUse(BadInput):
    pass


@contextmanager
def holding(folder: Path, key: str = "out") -> Iterator[None]:
    """It leaves nothing behind: folders that it had to make go again, unless they were written to."""
    check_writable(key, folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        descriptor = _lock(folder / _LOCK_FILE)
    except BlockingIOError:
        raise FolderInUse(
            f"{key}: {folder} is in use by another servetune command. Wait for it, or choose another out."
        ) from None
    except OSError as error:
        raise BadInput(f"{key}: {folder} cannot be used ({error.strerror}). Choose another {key}.") from None
    try:
        yield
    finally:
        (folder / _LOCK_FILE).unlink(missing_ok=True)
        os.close(descriptor)
        with suppress(OSError):
            for path in made:
                path.rmdir()


def is_held(folder: Path) -> bool:
    try:
        with (folder / _LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock(file: Path) -> int:
    """A holder that is leaving may remove the file, or its folder, at any point of this."""
    for _ in range(_MOST_ATTEMPTS):
        with suppress(FileNotFoundError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as opened:
                _lock_if_offered(opened.fileno(), file.parent)
                if os.path.samestat(os.fstat(opened.fileno()), file.stat()):
                    return os.dup(opened.fileno())
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def _lock_if_offered(descriptor: int, folder: Path) -> None:
    """Some clusters' file systems have no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        say(f"{folder} cannot be locked ({error.strerror}). Start no other command there.", "yellow")
