"""One job at a time on each GPU of a machine, whichever home or user it belongs to."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say

FOLDER_VARIABLE = "SERVETUNE_LOCK_DIR"


def lock_gpus(ids: Iterable[str]) -> ExitStack:
    """Waits for them, in a fixed order, so that two jobs never wait for each other."""
    # Not TMPDIR, which schedulers give each job its own of.
    folder = Path(os.environ.get(FOLDER_VARIABLE, "/tmp"))
    with ExitStack() as held:
        for gpu in sorted(ids):
            descriptor = _open(folder / f"servetune-gpu-{gpu}.lock")
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for GPU {gpu}, which another servetune job is using.")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        return held.pop_all()


def _open(file: Path) -> int:
    """Read-only, and never with O_CREAT if it exists: /tmp refuses both for another user's file."""
    try:
        with suppress(FileExistsError):
            file.touch(exist_ok=False)
            file.chmod(0o644)
        return os.open(file, os.O_RDONLY)
    except OSError as error:
        raise BadInput(
            f"{file}: {error.strerror}. Set {FOLDER_VARIABLE} to a folder that all jobs share."
        ) from None
