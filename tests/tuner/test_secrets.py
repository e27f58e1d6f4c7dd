"""Secrets reach the server that needs them, and no file or message."""

import json
import shlex
import socket
from pathlib import Path

import pytest

from server_fixtures import COMMAND
from servetune.tuner.base.secrets import concealed, masked
from servetune.tuner.base.text import quoted

pytestmark = pytest.mark.thorough

MARK = "madeup"  # is in every secret
FLAGS = [
    *("--api-key", f"{MARK}1", f"--hf_token={MARK}2", "--ssl-keyfile-password", f"{MARK} 3"),
    *("--otlp-traces-endpoint", f"https://me:{MARK}4@traces/"),
    *("--model-loader-extra-config", json.dumps({"s3_secret_access_key": f"{MARK}5"})),
    *("--header", f"Authorization: Bearer {MARK}6", "--enforce-eager"),
]
WITH_A_VARIABLE = COMMAND.replace("=", f"=env AWS_SESSION_TOKEN={MARK}7 ", 1)
VARIABLES = {
    "HF_TOKEN": f"{MARK}8",
    "VLLM_API_KEY": f"{MARK}9",
    "VLLM_PROXY": f"http://me:{MARK}10@proxy",
    "SERVETUNE_API_KEY": f"{MARK}11",
    "MLFLOW_TRACKING_TOKEN": f"{MARK}12",
}


def assert_nowhere(*outcomes):
    files = [file for file in Path().rglob("*") if file.is_file() and MARK.encode() in file.read_bytes()]
    lines = [line for o in outcomes for line in (o.stdout + o.stderr).splitlines() if MARK in line]
    assert (files, lines) == ([], [])


@pytest.fixture
def received(monkeypatch, tmp_path):
    """What the latest server was started with."""
    for name, value in (VARIABLES | {"MOCK_RECEIVED": str(tmp_path / "received")}).items():
        monkeypatch.setenv(name, value)
    return lambda: json.loads((tmp_path / "received").read_text())


@pytest.fixture
def stores(storage, monkeypatch):
    """The tracking server is down, so its runs stay in the study store."""
    for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):  # a command sets them from its URL
        monkeypatch.setenv(name, "")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        down = f"tracking.uri=http://me:{MARK}13@127.0.0.1:{reserved.getsockname()[1]}"
        yield [down, f"search.storage={storage}?sslpassword={MARK}14"] if storage else []


def test_no_command_keeps_or_prints_a_secret(stores, received, servetune, checkpoints):
    model = [f"model.path={checkpoints('llama')}", "workload=synthetic", "workload.requests=2"]
    settings = [*model, "workload.max_tokens=4", "backend=vllm", WITH_A_VARIABLE, *stores]
    flags, quick = f"backend.flags={shlex.join(FLAGS)}", ["search.trials=1", "search.confirm_repeats=2"]
    Path("../mine.yaml").write_text(
        f"defaults: [config, _self_]\nbackend: {{flags: {json.dumps(shlex.join(FLAGS))}}}"
    )
    two = ",".join(quoted(f"--api-key {MARK}{n} --seed {n}") for n in (15, 16))
    commands = [
        ["measure", *settings, flags, "out=measured"],
        ["tune", *settings, flags, *quick, "out=tuned"],
        ["measure", "-m", *settings, flags, "seed=0,1", "out=sweep"],
        ["measure", "-m", *settings, f"backend.flags={two}", "out=swept"],
        ["measure", "-m", "--config-dir", "..", "--config-name", "mine", *settings, "out=filed"],
        ["compare", *settings, "compare.key=backend.flags", f"compare.values=[{two}]", "compare.repeats=2"],
        ["measure", *settings, flags, "--cfg", "job"],
        ["measure", *settings, flags, "--cfg", "hydra"],
        *(["report", f"report.from={folder}"] for folder in ("tuned", "swept")),
        *(["export", "export.from=tuned", f"export.target={name}"] for name in ("vllm", "sglang")),
    ]
    if stores:  # the others differ only in how the flags are given
        commands = [*commands[:3], commands[6], commands[8]]
    outcomes = [servetune(*commands[0])]
    assert received()["arguments"][-len(FLAGS) :] == FLAGS
    assert (VARIABLES | {"AWS_SESSION_TOKEN": f"{MARK}7"}).items() <= received()["variables"].items()
    outcomes += [servetune(*command) for command in commands[1:]]
    assert [outcome.code for outcome in outcomes] == [0] * len(commands), [o.stderr for o in outcomes]
    assert "--enforce-eager" in Path("measured/servers/0/server.log").read_text()
    assert_nowhere(*outcomes)


def test_a_saved_config_asks_for_its_secret_by_name(ask, received, servetune, monkeypatch):
    ask("measure", "backend=vllm", COMMAND, f"backend.flags=--api-key {MARK}1 --x", "workload.requests=1")
    again = ["measure", "--config-dir", "run", "--config-name", "as-run"]
    servetune(*again).assert_refused("backend.flags", "SERVETUNE_SECRET_API_KEY")
    monkeypatch.setenv("SERVETUNE_SECRET_API_KEY", f"{MARK}2")
    outcome = servetune(*again)
    assert (outcome.code, received()["arguments"][-2]) == (0, f"{MARK}2")
    assert_nowhere(outcome)


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]])
@pytest.mark.parametrize(
    "overrides",
    [
        [f"backend.url=http://me:{MARK}@127.0.0.1:1"],
        [f"backend.metrics_url=http://127.0.0.1:1/metrics?token={MARK}"],
        [f"model.path=https://me:{MARK}@hub/model"],
        ["compare.key=backend.url", f"compare.values=['http://me:{MARK}@a','http://b']"],
        ["backend=vllm", f"backend.flags=--api-key {MARK} 'open"],
        [f"backend.flag='--api-key {MARK}'"],
        [f"+backend.flag='--api-key {MARK}'"],
        [f"backend={{flags:'--api-key {MARK}'}}"],
        [f"backend.flag=--api-key={MARK}"],
    ],
    ids=lambda overrides: overrides[-1][:22],
)
def test_a_refusal_repeats_no_secret(overrides, sweep, servetune):
    outcome = servetune("measure", *sweep, *overrides, "out=run")
    assert (outcome.code, "Traceback" in outcome.stderr) == (2, False)
    assert_nowhere(outcome)


@pytest.mark.parametrize(
    "words",
    [
        "--max-num-batched-tokens 8192  --tokenizer org/name --ssl-keyfile a.pem",
        "--eos-token '</s>' --num-experts-per-token 8 --hf-token --enforce-eager",
        "env HF_HOME=/models docker run -e HF_TOKEN image --endpoint http://host:1/path",
    ],
)
def test_words_without_a_secret_stay_as_they_were_typed(words):
    assert concealed(words, {}) == words


def test_each_of_several_keys_gets_a_variable():
    variables = {}
    assert shlex.split(concealed("--api-key one two --x y", variables))[-2:] == ["--x", "y"]
    assert variables == {"SERVETUNE_SECRET_API_KEY": "one", "SERVETUNE_SECRET_API_KEY_2": "two"}


def test_a_message_keeps_the_keys_of_the_config():
    message = "compare.key=draft: there is no such key. Put its key in the variable SERVETUNE_API_KEY."
    assert masked(message) == message
