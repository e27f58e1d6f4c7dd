"""The worker's end: answers calls on a host object until the tuner goes away."""

import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from servetune.runtime.errors import BadInput
from servetune.tuner.worker.process import WorkerFault

Report = Callable[[float], None]

_REPORT_INTERVAL_S = 0.25


def answer_calls(make_host: Callable[[Report, Connection], object]) -> None:
    threading.Thread(target=_die_with_the_tuner, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    last_report = 0.0

    def report(fraction: float) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _REPORT_INTERVAL_S:
            last_report = time.monotonic()
            connection.send(("progress", fraction))

    host = make_host(report, connection)
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return _die_with_the_tuner()
        try:
            connection.send(("result", getattr(host, method)(*arguments)))
        except BadInput as error:
            connection.send(("bad input", str(error)))
        except WorkerFault as fault:  # of a role that this worker started
            connection.send(("error", str(fault)))
        except Exception as error:
            if select.select([sys.stdin], [], [], 0.1)[0]:  # the call failed because its caller died
                return _die_with_the_tuner()
            traceback.print_exc()
            connection.send(("error", f"{type(error).__name__}: {error}"))


def _die_with_the_tuner() -> None:
    os.read(sys.stdin.fileno(), 1)
    for counters in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):  # CUDA IPC would leave these behind
        counters.unlink(missing_ok=True)
    os.killpg(0, signal.SIGKILL)
