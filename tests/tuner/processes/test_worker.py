import subprocess
import sys
from pathlib import Path

import pytest

from folders import SUPPORT
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import ServingService
from servetune.tuner.processes.worker import Worker


@pytest.fixture(autouse=True)
def importable_host(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")


@pytest.mark.parametrize(
    ("trial", "reason"),
    [("die", "died (Killed)"), ("raise", "illegal memory"), ("hang", "no progress for 3 s")],
)
def test_a_fault_costs_one_trial_and_the_next_worker_is_set_up_again(trial, reason, tmp_path):
    worker, progress = Worker(tmp_path, "faulty_host"), []
    backend = BuiltinBackend(worker, timeout_s=3)
    try:
        backend.set_up(call_of(ServingService.load, "weights"))
        _, first_pid = backend.measure("fine", progress.append)
        assert backend.measure("fine", progress.append) == ("weights", first_pid)
        assert reason in backend.measure(trial, progress.append).reason
        assert not Path(f"/proc/{first_pid}").exists()
        assert backend.measure("fine", progress.append)[0] == "weights"
        assert progress[0] == 0.5
    finally:
        worker.stop()


def test_a_busy_worker_does_not_outlive_a_killed_tuner():
    script = "from servetune.tuner.processes.worker import Worker\n"
    script += "from servetune.tuner.processes.calls import Call\n"
    script += "Worker('.', 'faulty_host').call(Call('ServingService', 'measure', ('hang', None), {}))"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as tuner:
        assert tuner.stdout.readline() == b"hanging\n"
        tuner.kill()
        assert tuner.communicate(timeout=60)[0] == b""  # the worker holds this pipe open while it lives
