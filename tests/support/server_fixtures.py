"""Fixtures that measure mock_engine.py."""

import json
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import mock_engine

PROMPTS = [[1 + index, 7, 7] for index in range(24)]
TOKENS = 40
COMMAND = f"backend.command={shlex.join([sys.executable, mock_engine.__file__])}"


@pytest.fixture
def ask(servetune):
    """Runs a command on 24 prompts of token ids, for a model that our own runtime does not have."""
    for folder, config in (("model", {"model_type": "gemma9", "vocab_size": 500}), ("head", {})):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps(config))
    Path("p.jsonl").write_text("".join(f"{json.dumps({'prompt_token_ids': p})}\n" for p in PROMPTS))
    shared = [
        "model.path=model",
        "workload.path=p.jsonl",
        f"workload.max_tokens={TOKENS}",
        "workload.warm_up=0",
    ]

    def run(command, *arguments, code=0, out="run"):
        outcome = servetune(command, *shared, "workload.concurrency=4", f"out={out}", *arguments)
        assert code is None or outcome.code == code, outcome.stderr
        assert "Traceback" not in outcome.stderr
        return outcome

    run.shared = shared
    return run


@pytest.fixture
def engine():
    """Starts a running server. `at` holds the overrides that name it."""
    with ExitStack() as stack:

        def start(**behaviour):
            found = stack.enter_context(mock_engine.running(**behaviour))
            found.at = [f"backend={found.behaviour.engine}", f"backend.url={found.url}"]
            return found

        yield start


def started(name="vllm", **behaviour):
    flags = shlex.join(["--behave", json.dumps({"pid_file": "pids", **behaviour})])
    return [f"backend={name}", COMMAND, f"backend.flags={flags}"]
