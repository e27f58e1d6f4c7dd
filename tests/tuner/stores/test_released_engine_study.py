"""A study on an engine, as a release stored it. Never rewrite the archive: add one for a new format.

It holds what `tune STUDY search.trials=4 out=tuned` left, without the reports, the logs and MLflow's files.
"""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import mock_engine
from folders import DATA
from rounding import rounded
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.exports.variables import read_by

pytestmark = pytest.mark.thorough

BEHAVIOUR = {
    "pid_file": "pids",
    "step_s": 0.5,
    "release": "0.36.0",
    "effects": {"max-num-seqs=3": 0.4, "FAST_PATH=1": 0.3, "gear=3": "CUDA out of memory"},
}
STUDY = [
    *("backend=vllm", "backend.command=mock-engine", "+backend.args.gear=1"),
    f"backend.flags={shlex.join(['--behave', json.dumps(BEHAVIOUR)])}",
    *("workload=synthetic", "workload.requests=4", "workload.max_tokens=2", "workload.concurrency=4"),
    *("+search.space.backend.args={max-num-seqs:[3,2],gear:[3]}", "+search.space.backend.env.FAST_PATH=[1]"),
    *("search.only_space=true", "search.study=kept", "search.finalists=1", "search.confirm_repeats=2"),
    "workload.warm_up=0",
]


@pytest.fixture(autouse=True)
def released(servetune, monkeypatch):
    shutil.unpack_archive(DATA / "released/format_2_engine.zip")
    program = Path("mock-engine").resolve()
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, mock_engine.__file__])} "$@"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    # The study is bound to its device, and to the variables that its servers inherited.
    for name in read_by(EXPORTERS["vllm"], os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setattr("servetune.tuner.backends.servers.backend.visible_gpus", list)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


def test_it_resumes_without_a_start(servetune, result):
    outcome = servetune("tune", *STUDY, "search.trials=4", "out=again")
    assert outcome.code == 0, outcome.stderr
    before, after = result("tuned"), result("again")
    assert (after["study"]["resumed"], Path("pids").exists()) == (True, False)
    for section in ("trials", "confirmation", "verdict", "best", "changes", "server_starts"):
        assert rounded(after[section]) == rounded(before[section])


def test_its_best_config_runs_and_its_result_is_reported_and_exported(servetune, result):
    outcome = servetune("measure", "--config-dir", "tuned", "--config-name", "best", "out=again")
    assert outcome.code == 0, outcome.stderr
    backend = result("again")["config"]["backend"]
    assert (backend["args"], backend["env"]) == ({"gear": 1, "max-num-seqs": 3}, {"FAST_PATH": 1})
    assert servetune("report", "report.from=tuned").code == 0
    assert "Flags to set: --max-num-seqs 3" in Path("tuned/report.md").read_text()
    assert servetune("export", "export.from=tuned", "export.target=vllm", "out=x").code == 0
    assert all(part in Path("x/launch.sh").read_text() for part in ("FAST_PATH=1 ", "--max-num-seqs 3"))
