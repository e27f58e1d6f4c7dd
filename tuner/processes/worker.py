"""The tuner's end of a worker. A fault there, such as a poisoned CUDA context, cannot reach this process."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.disk import DiskFull
from servetune.tuner.processes.calls import Call
from servetune.tuner.processes.gpu_lock import lock_gpus
from servetune.tuner.trials.failure import RunFailed
from servetune.tuner.trials.trial import Progress

HOST_MODULE = "servetune.tuner.worker.main"
FRONT_MODULE = "servetune.tuner.worker.server_front"
TEXT_MODULE = "servetune.tuner.worker.text"

_Answer = TypeVar("_Answer")


class WorkerFault(Exception):
    """The worker failed, died or fell silent. It is gone, and the next call starts another."""


class WorkerLost(Exception):
    """Its machine took the worker away, through no fault of the trial."""


class WorkerGone(RunFailed):
    """It was lost, and none like it can be had."""


class WorkerHandle(Protocol):
    @property
    def running(self) -> bool: ...
    def lock_gpus(self, ids: Sequence[str]) -> None: ...
    def stop(self) -> object: ...
    def close(self) -> None: ...
    def call(
        self, call: Call[_Answer], timeout_s: float | None = None, progress: Progress | None = None
    ) -> _Answer: ...


class Worker:
    def __init__(self, kernel_cache: Path, module: str | None = None, name: str = "worker") -> None:
        self._module, self._name = module or HOST_MODULE, name
        self._locked: set[str] = set()
        self._locks = ExitStack()
        self._environment = {
            "TRITON_CACHE_DIR": str(kernel_cache),
            "TRITON_DEFAULT_FP_FUSION": "1",  # the default changes between Triton releases
            "TRANSFORMERS_VERBOSITY": "error",
            "HF_HUB_VERBOSITY": "error",
            "TOKENIZERS_PARALLELISM": "false",
        }
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        if self._process:
            return
        self._connection, theirs = Pipe()
        with theirs:
            # -P keeps the user's folder off sys.path. The worker exits when its stdin closes, so it
            # does not outlive this process. In a session of its own, it leaves Ctrl-C to us.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=self._environment | os.environ,
                start_new_session=True,
            )

    def lock_gpus(self, ids: Sequence[str]) -> None:
        """They stay locked until `close`, so that no other job slips in while a worker is replaced."""
        if not self._locked.issuperset(ids):
            self._locked.update(ids)
            self._locks.close()
            self._locks = lock_gpus(self._locked)

    def close(self) -> None:
        self.stop()
        self._locks.close()
        self._locked.clear()

    def stop(self) -> int | None:
        """Returns the worker's exit status."""
        if not self._process:
            return None
        process, self._process = self._process, None
        with process, self._connection, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # compilers that it started go too
        return process.returncode

    def call(
        self, call: Call[_Answer], timeout_s: float | None = None, progress: Progress | None = None
    ) -> _Answer:
        """`timeout_s` bounds the silence between signs of progress."""
        self.start()
        self.send(call)
        while self.poll(timeout_s):
            match self.recv():
                case "progress", fraction if progress:
                    progress(fraction)
                case "result", result:
                    return cast(_Answer, result)
        self.stop()
        raise WorkerFault(f"the {self._name} made no progress for {timeout_s:g} s (worker.timeout_s)")

    def send(self, message: object, *sockets: socket.socket) -> None:
        """The worker takes each socket with `received_socket`."""
        with suppress(ConnectionError):  # the next recv says why it is gone
            self._connection.send(message)
            for each in sockets:
                send_handle(self._connection, each.fileno(), 0)

    def fileno(self) -> int:
        return self._connection.fileno()

    def poll(self, timeout_s: float | None = 0) -> bool:
        return self._connection.poll(timeout_s)

    def recv(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self.stop() or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerFault(f"the {self._name} died ({cause})") from None
        match message:
            case "bad input", reason:
                raise BadInput(reason)
            case "error", reason:
                self.stop()
                raise WorkerFault(reason)
            case "disk full", reason:
                self.stop()
                raise DiskFull(reason)
        return message
