"""An export holds the flags and variables of the server that was measured, or names them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from server_fixtures import COMMAND

VARIABLES = {"VLLM_ATTENTION_BACKEND": "FLASHINFER", "NCCL_ALGO": "Ring; $(id)"}
FLAGS = "backend.flags=--enforce-eager --hf-token made-up-token --served-model-name 'a b'"


@pytest.fixture
def measured(ask, monkeypatch, tmp_path):
    more = {"VLLM_S3_SECRET": "made-up-key", "SGLANG_X": "1", "MOCK_RECEIVED": str(tmp_path / "received")}
    with monkeypatch.context() as patch:
        for name, value in (VARIABLES | more).items():
            patch.setenv(name, value)
        ask("measure", "backend=vllm", COMMAND, FLAGS, "workload.requests=2")


def test_launch_sh_starts_what_was_measured_once_it_is_given_the_secrets(measured, servetune, tmp_path):
    said = servetune("export", "export.from=run", "export.target=vllm", "out=x").stderr
    assert all(part in said for part in ("backend.command", "vLLM 9.8.7", "SERVETUNE_SECRET_HF_TOKEN"))
    (tmp_path / "vllm").write_text('#!/bin/bash\nprintf "%s\\n" "$@"; env')
    (tmp_path / "vllm").chmod(0o755)

    def launch(**secrets):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **secrets}
        return subprocess.run(["x/launch.sh"], env=variables, capture_output=True, text=True)

    assert (launch().returncode, "SERVETUNE_SECRET_HF_TOKEN" in launch().stderr) == (1, True)
    lines = launch(SERVETUNE_SECRET_HF_TOKEN="t u", VLLM_S3_SECRET="k").stdout.splitlines()
    assert lines[3:8] == ["--enforce-eager", "--hf-token", "t u", "--served-model-name", "a b"]
    assert {f"{name}={value}" for name, value in VARIABLES.items()} <= set(lines)
    assert "SGLANG_X=1" not in lines


def test_another_engines_export_names_what_it_leaves_out(measured, servetune):
    assert servetune("export", "export.from=run", "export.target=sglang", "out=x").code == 0
    left_out = str(json.loads(Path("x/provenance.json").read_text())["not_expressed"])
    assert all(part in left_out for part in ("--enforce-eager", "VLLM_ATTENTION_BACKEND=FLASHINFER"))
    assert "--enforce-eager" not in Path("x/launch.sh").read_text()


def test_a_run_of_an_earlier_release_loses_its_secret_and_says_what_it_lacks(measured, servetune, result):
    older = result("run")
    del older["environment"]["server_variables"]
    older["config"]["backend"]["flags"] = "--api-key made-up-key"
    Path("run/result.json").write_text(json.dumps(older))
    assert "did not record" in servetune("export", "export.from=run", "export.target=vllm", "out=x").stderr
    assert servetune("report", "report.from=run", "out=y").code == 0
    assert not any("made-up" in file.read_text() for file in Path().glob("[xy]/*"))
