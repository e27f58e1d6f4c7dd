"""How `servetune serve` starts and ends."""

import json
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from modelled_host import GEMMS, VERSIONS
from running_server import eventually, read, running_server
from servetune.kernels.gemm.rules import default_tile
from servetune.tuner.commands import serve
from servetune.tuner.jobs.given_tiles import table_of
from servetune.tuner.trials.measurement import Environment
from some_gpus import H100
from tiny_models import edit_json

LONG = {"prompt": [1], "max_tokens": 500, "ignore_eos": True}


@pytest.fixture
def tiny(checkpoints):
    return f"model.path={checkpoints('llama')}"


@pytest.fixture
def served(servetune, monkeypatch):
    """The config that a command line would serve, and what it says about it."""

    def compose(*arguments):
        seen = []
        monkeypatch.setattr(serve, "run", lambda invocation: seen.append(invocation.given.provisional))
        outcome = servetune("serve", *arguments)
        assert outcome.code == 0, outcome.stderr
        return seen[0], outcome.stderr

    return compose


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["workload.temperature=0.5"], "workload.temperature has no effect on a server"),
        (["workload=mt_bench"], "workload has no effect"),
        (["+backend.args.max-num-seqs=4"], "backend.args.max-num-seqs has no effect"),
        (["out=run"], "out has no effect"),
        (["backend=vllm"], "Add backend=builtin"),
        (["backend.url=http://127.0.0.1:1"], "for another server"),
        (["-m", "draft=none,gqa"], "Leave out -m"),
        (["serve.host=not an address"], "serve.host"),
        (["serve.max_queue=-1"], "serve.max_queue"),
        (["gemm.tiles=gone.json"], "gemm.tiles"),
    ],
)
def test_what_a_server_cannot_use_is_refused(servetune, arguments, words):
    servetune("serve", *arguments).assert_refused(words)
    assert not list(Path().iterdir())


def test_a_port_in_use_is_refused_before_the_model_is_opened(servetune):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = servetune("serve", "model.path=./gone", f"serve.port={taken.getsockname()[1]}")
    outcome.assert_refused("serve.port", "in use")


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("localhost", None, False)]
)
def test_an_open_address_without_a_key_gets_a_warning(servetune, monkeypatch, tiny, host, key, warns):
    monkeypatch.setenv("SERVETUNE_API_KEY", key) if key else monkeypatch.delenv("SERVETUNE_API_KEY", False)
    outcome = servetune("serve", tiny, f"serve.host={host}", "serve.port=0", "serve.context=2000")
    outcome.assert_refused("serve.context: the model's limit is 1024")
    assert ("Anyone who can reach" in outcome.stderr) == warns


@pytest.mark.thorough
def test_what_either_process_refuses_ends_the_start(servetune, checkpoints, tiny):
    outcome = servetune("serve", tiny, "serve.port=0", "kv.pages=2", "serve.context=100")
    outcome.assert_refused("kv.pages", "serve.context")
    shutil.copytree(checkpoints("llama"), "model")
    edit_json(Path("model/generation_config.json"), top_p=7)
    servetune("serve", "model.path=model", "serve.port=0").assert_refused("bad top_p")


def test_the_prefix_cache_is_on_unless_it_is_turned_off(served):
    config, said = served("serve.name=007")
    assert (config.kv.prefix_cache, config.serve.name, said) == (True, "007", "")
    assert not served("kv.prefix_cache=false")[0].kv.prefix_cache


def test_a_seed_is_named_unless_it_draws_the_weights(served):
    assert "seed has no effect" in served("seed=3")[1]
    assert not served("seed=3", "model.random_weights=true")[1]


def test_another_engines_config_is_served_only_when_asked(servetune, served):
    Path("best.yaml").write_text(
        "defaults: [base, _self_, groups]\nengine: {max_batch: 7}\ngates: {min_gsm8k_accuracy: 0.5}\n"
        "backend: {name: vllm, args: {max-num-seqs: 4}}"
    )
    arguments = "--config-dir", ".", "--config-name", "best"
    servetune("serve", *arguments).assert_refused("for another server")
    config, said = served(*arguments, "backend.name=builtin")
    assert (config.engine.max_batch, config.backend.args) == (7, {})
    assert "does not use these sections of the config: backend, gates." in said


@pytest.mark.parametrize("tuned_on", ["Modelled GPU", "Another GPU"])
def test_tiles_reach_the_engine_and_foreign_ones_are_checked_first(
    servetune, modelled, monkeypatch, checkpoints, tuned_on
):
    monkeypatch.setattr("servetune.tuner.processes.worker.HOST_MODULE", "modelled_engine_host")
    tiles = [(shape.at(8), default_tile(shape.at(8), H100)) for shape, _ in GEMMS]
    good, bad = (f"{shape} {tile}" for shape, tile in tiles)
    modelled.set(device="Modelled GPU", faults={f"tile {bad}": "abort"})
    table = table_of(tiles, "bf16", Environment("builtin", "cuda", tuned_on, H100, VERSIONS), {})
    Path("tiles.json").write_text(json.dumps(table.plain()))
    model = f"model.path={checkpoints('llama')}", "model.quantization=mxfp8"
    outcome = servetune("serve", *model, "gemm.tiles=tiles.json", "serve.port=0")
    outcome.assert_refused("it has no model")
    is_foreign = tuned_on == "Another GPU"
    assert modelled.calls("tile") == [good, bad] * is_foreign
    assert modelled.calls("serve") == [[good] if is_foreign else [good, bad]]
    assert ("runs on its default tile" in outcome.stderr) == is_foreign


@pytest.mark.thorough
def test_a_runs_config_serves_without_its_workload_and_drains_on_sigterm(servetune, tiny, tmp_path):
    Path("prompts.jsonl").write_text('{"prompt_token_ids": [5, 6, 7]}')
    arguments = tiny, "workload.path=prompts.jsonl", "kv.pages=40", "engine.max_batch=2", "out=run"
    assert servetune("measure", *arguments).code == 0
    measured = json.loads(Path("run/outputs.jsonl").read_text().splitlines()[0])["output_token_ids"]
    shutil.move("run", tmp_path / "run")
    shutil.rmtree("servetune-home")
    Path("prompts.jsonl").unlink()

    with running_server(tmp_path, "--config-dir", "run", "--config-name", "as-run") as server:
        assert "A request may have 640 tokens, since kv.pages" in server.stderr
        assert "sections of the config: workload." in server.stderr
        reply = server.complete([5, 6, 7], max_tokens=len(measured), temperature=0, return_token_ids=True)
        assert (reply["choices"][0]["token_ids"], reply["model"]) == (measured, tiny.partition("=")[2])

        connections = [server.send("/v1/completions", LONG | {"stream": each}) for each in (False, True)]
        eventually(lambda: server.metric("num_requests_running") == 2)
        children = server.processes
        for process in (server.process, *children):  # as systemd does
            process.send_signal(signal.SIGTERM)
        eventually(lambda: server.call("/health")[0] == 503)
        server.process.terminate()
        assert read(connections[0])[1]["usage"]["completion_tokens"] == 500
        assert read(connections[1])[1][-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
    assert not psutil.wait_procs(children, 30)[1]


@pytest.mark.thorough
def test_no_client_is_left_hanging_when_the_engine_dies(tiny, tmp_path):
    import openai

    with running_server(tmp_path, tiny, "model.random_weights=true") as server:
        whole = server.send("/v1/completions", LONG)
        stream = server.client.completions.create(model=server.name, prompt="a", stream=True, extra_body=LONG)
        eventually(lambda: server.metric("num_requests_running") == 2)
        server.child("main").kill()
        with pytest.raises(openai.APIError, match="the engine died"):
            list(stream)
        assert read(whole)[0] == 503
        assert server.process.wait(60) == 1
        assert server.stderr.endswith("servetune: error: the engine died (Killed)\n")
        with pytest.raises(ConnectionError):
            server.call("/health")


@pytest.mark.thorough
@pytest.mark.parametrize("victim", ["front", "context role", "command"])
@pytest.mark.exhaustive("front", "context role")
def test_an_idle_server_goes_with_any_of_its_processes(tiny, tmp_path, victim):
    arm = "disaggregated" if victim == "context role" else "aggregated"
    with running_server(tmp_path, tiny, f"arm={arm}") as server:
        children = server.processes
        victims = {"front": [server.child("server_front")], "command": [server.process]}
        (victims.get(victim) or server.child("main").children())[0].kill()
        code = server.process.wait(60)
        assert victim == "command" or (code, f"{victim} died" in server.stderr) == (1, True), server.stderr
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in children))
