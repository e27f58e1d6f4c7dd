"""The worker's end: answers calls of its services until the tuner goes away."""

import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Literal, NoReturn

from servetune.runtime.base.errors import BadInput, PeerLost
from servetune.tuner.base.disk import full_disk_behind
from servetune.tuner.base.garbage import without_collections
from servetune.tuner.processes.calls import Call
from servetune.tuner.processes.worker import WorkerFault
from servetune.tuner.trials.trial import Progress

_REPORT_INTERVAL_S = 0.25


def answer_calls(make_services: Callable[[Progress, Connection], Sequence[object]]) -> None:
    threading.Thread(target=_die_with_the_tuner, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    last_report = 0.0

    def report(fraction: float) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _REPORT_INTERVAL_S:
            last_report = time.monotonic()
            connection.send(("progress", fraction))

    with without_collections():  # it imports torch and transformers
        services = make_services(report, connection)
    while True:
        try:
            call: Call[object] = connection.recv()
        except (EOFError, ConnectionError):
            _die_with_the_tuner()
        try:
            connection.send(("result", call.on(*services)))
        except Exception as error:
            if full := full_disk_behind(error):
                give_up(str(full), "disk full")
            if not isinstance(error, BadInput):
                _fail(error)
            connection.send(("bad input", str(error)))


def received_socket(connection: Connection) -> socket.socket:
    """One that came with the call in progress."""
    return socket.socket(fileno=recv_handle(connection))


def _fail(error: Exception) -> NoReturn:
    if isinstance(error, WorkerFault | PeerLost):  # of another role or rank
        give_up(str(error))
    if select.select([sys.stdin], [], [], 0.1)[0]:  # the call failed because its caller died
        _die_with_the_tuner()
    traceback.print_exc()
    give_up(f"{type(error).__name__}: {error}")


def give_up(reason: str, kind: Literal["error", "disk full"] = "error") -> NoReturn:
    """Tells the caller, and exits at once: other ranks may be waiting for this one."""
    with suppress(OSError):
        Connection(os.dup(int(sys.argv[1]))).send((kind, reason))
    _die()


def _die_with_the_tuner() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    _die()


def _die() -> NoReturn:
    for counters in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):  # CUDA IPC would leave these behind
        counters.unlink(missing_ok=True)
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
