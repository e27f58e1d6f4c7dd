"""Commands in processes of their own, forked from one that has done the slow imports."""

import gc
import multiprocessing
import os
import sys
import time
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(f"servetune.tuner.commands.{name}" for name in ("tune", "measure", "compare")),
        "servetune.tuner.cli.sweep_run",
        "servetune.tuner.cli.hydra_app.dispatch",
        "mlflow.store.tracking.sqlalchemy_store",
    ]
)


def _run(arguments, environment, output, host_module):
    from servetune.tuner import cli
    from servetune.tuner.processes import worker as process

    gc.freeze()  # a collection would copy every page
    gc.set_threshold(50_000)
    os.environ.update(environment)
    process.HOST_MODULE = host_module
    with Path(output).open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv[1:] = arguments
    try:
        sys.exit(cli.main())
    finally:
        # Unlike a main process, a forked one would wait out the five idle minutes of joblib's workers.
        for child in multiprocessing.active_children():
            child.terminate()


def make_stores():
    """The `servetune` fixture copies them, where a process of its own would take seconds to make them."""
    from servetune.tuner.stores.database import Database
    from servetune.tuner.tracking.mlflow_server import TrackingServer

    home = Path("servetune-home").resolve()
    if not home.exists():
        home.mkdir()
        Database(home).close()
        TrackingServer(home, None, "servetune").page_of_runs()


def start(*arguments, output="output.txt", with_stores=True):
    from servetune.tuner.processes.worker import HOST_MODULE

    if with_stores:
        make_stores()
    command = _FORKS.Process(target=_run, args=(list(arguments), dict(os.environ), output, HOST_MODULE))
    command.start()
    return command


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    """A zombie is dead, though a container may have no init to clear it away."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
