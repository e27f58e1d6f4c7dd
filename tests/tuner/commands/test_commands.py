"""Whole commands, with a real worker, on tiny checkpoints."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import optuna
import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from forked import wait_until
from servetune.tuner.stores.sqlite import sqlite_url
from tiny_models import edit_json, transformers_greedy

METRICS = {"output_tok_s", "total_tok_s", "ttft_ms_p50", "ttft_ms_p99", "tpot_ms_p50", "tpot_ms_p99"}
METRICS |= {"output_tok_s_per_gpu", "user_tok_s", "memory_gb", "graph_memory_mb", "capture_s"}
METRICS |= {"prefix_hit_rate"}
SMALL = ["workload.requests=8", "workload.concurrency=5", "workload.max_tokens=6"]


def outputs(folder):
    return [json.loads(line) for line in Path(folder, "outputs.jsonl").read_text().splitlines()]


def test_measure_serves_a_prompt_file_as_transformers_does(servetune, checkpoints, result, mlflow_runs):
    path = checkpoints("qwen3")
    Path("p.jsonl").write_text('{"prompt": "héllo [b]"}\n{"prompt_token_ids": [5, 6, 7]}\n')
    outcome = servetune(
        "measure", f"model.path={path}", "workload.path=p.jsonl", "out=run [red]", "home=é %20?"
    )
    assert outcome.code == 0, outcome.stderr
    assert "run [red]" in outcome.stdout
    assert sorted(map(str, Path().iterdir())) == ["p.jsonl", "run [red]", "é %20?"]
    tokenizer, rows = AutoTokenizer.from_pretrained(path), outputs("run [red]")
    prompts = [tokenizer("[héllo [b]]>")["input_ids"], [5, 6, 7]]
    expected = transformers_greedy(AutoModelForCausalLM.from_pretrained(path), prompts, 32, [256])
    assert [row["prompt_token_ids"] for row in rows] == prompts
    assert [row["output_token_ids"] for row in rows] == expected
    assert [row["text"] for row in rows] == tokenizer.batch_decode(expected, skip_special_tokens=True)
    stored, (run,) = result("run [red]"), mlflow_runs("é %20?")
    assert (stored["format"], stored["command"], stored["gates"]) == (1, "measure", [])
    assert set(stored["metrics"]) == METRICS
    assert run.data.metrics == stored["metrics"]
    assert (run.data.params["model.dtype"], run.data.params["workload.requests"]) == ("float32", "2")
    assert "do not carry over" in stored["environment"]["caveat"]


def test_tune_logs_every_trial_and_its_best_config_runs_after_a_move(
    servetune, checkpoints, result, mlflow_runs, device
):
    model = [f"model.path={checkpoints('llama')}", "model.quantization=mxfp8"]
    budget = ["search.trials=4", "search.tile_trials=3", "search.max_graphs=2", "search.confirm_repeats=2"]
    budget += ["search.finalists=1", "search.prune=false"]
    outcome = servetune("tune", *model, *SMALL, *budget, "out=tuned")
    assert outcome.code == 0, outcome.stderr
    on_gpu, stored = device.type == "cuda", result("tuned")
    assert ("skipping GEMM tiles" in outcome.stderr) != on_gpu
    assert (Path("tuned/tiles.json").exists(), len(stored["tiles"])) == (on_gpu, 4 * on_gpu)
    assert len({str(trial | {"metrics": 0, "name": 0}) for trial in stored["trials"]}) == 4
    assert stored["trials"][1]["graphs"]["batch_sizes"] == stored["graphs"]["proposed"]
    assert set(stored["graphs"]["histogram"]) <= set(stored["graphs"]["step_ms"])
    improved = stored["confirmation"]["gain"]["low"] > 0
    assert stored["verdict"] == ("improved" if improved else "keep_default")
    kept = stored["confirmation"]["tuned" if improved else "default"]
    assert stored["metrics"] == kept["metrics"]

    runs = mlflow_runs()
    children = [run for run in runs if run.data.tags.get("stage") in ("default", "serving", "confirm")]
    assert len(children) == 4 + any(found["kept"] for found in stored["tiles"]) + 2 * 2
    assert {run.info.status for run in runs} == {"FINISHED"}
    of_drafts = {"acceptance_length", "acceptance_rate", "draft_kv_bytes_per_token"}  # n-grams are tried too
    for child in children:
        assert child.data.tags["mlflow.parentRunId"] == stored["mlflow_run_id"]
        assert child.data.tags["environment.device"] == stored["environment"]["device"]
        assert set(child.data.metrics) - of_drafts == METRICS | {"gsm8k_accuracy"}
        assert child.data.params["model.quantization"] == "mxfp8"
    storage = sqlite_url(Path("servetune-home/studies.db").resolve())
    assert (
        len(optuna.load_study(study_name=f"{stored['study']['name']}/serving", storage=storage).trials) == 4
    )

    shutil.move("tuned", "moved")
    assert not {"home", "out"} & set(yaml.safe_load(Path("moved/best.yaml").read_text()))
    best = ["--config-dir", "moved", "--config-name", "best"]
    outcome = servetune("measure", *best, "-m", "workload=synthetic", "workload.max_tokens=2,3", "out=again")
    assert outcome.code == 0, outcome.stderr
    for job, tokens in enumerate((2, 3)):
        again = result(f"again/{job}")
        assert (again["config"]["graphs"], again["config"]["workload"]["name"]) == (
            kept["graphs"],
            "synthetic",
        )
        assert again["gemm"]["in_graphs"] == ("triton" if on_gpu else "native")
        assert len(again["gemm"]["tuned_shapes"]) == kept["tuned_shapes"]
        assert [len(row["output_token_ids"]) for row in outputs(f"again/{job}")] == [tokens] * 8


@pytest.mark.parametrize("fault", ["missing", "unsupported", "truncated", "long prompt"])
def test_a_bad_model_or_prompt_exits_with_2_and_leaves_no_run(fault, servetune, checkpoints, tmp_path):
    model, extra = shutil.copytree(checkpoints("llama"), tmp_path / "model"), []
    if fault == "missing":
        shutil.rmtree(model)
    elif fault == "unsupported":
        edit_json(model / "config.json", model_type="gpt2")
    elif fault == "truncated":
        os.truncate(model / "model.safetensors", 50_000)
    else:
        (tmp_path / "p.jsonl").write_text(json.dumps({"prompt_token_ids": [1] * 1025}))
        extra = [f"workload.path={tmp_path / 'p.jsonl'}"]
    fragments = {
        "missing": [str(model), "not a folder"],
        "unsupported": ["'gpt2'", "llama, qwen2, qwen3"],
        "truncated": ["model.safetensors is truncated"],
        "long prompt": ["p.jsonl, line 1", "1025 tokens", "context limit of 1024"],
    }
    servetune("tune", f"model.path={model}", *extra).assert_refused(*fragments[fault])
    assert not any(Path().iterdir())


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_an_interrupted_tune_closes_its_runs_and_the_ui_shows_them(servetune, checkpoints, mlflow_runs):
    servetune("ui").assert_refused("holds no runs")
    command = [sys.executable, "-m", "servetune"]
    arguments = ["tune", f"model.path={checkpoints('llama')}", "search.trials=1000"]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as tuning:
        next(line for line in tuning.stderr if line.startswith("trial 1"))
        tuning.terminate()
        assert "Traceback" not in tuning.stderr.read()  # ends only when the worker is gone too
    assert tuning.returncode == 130
    (parent,) = (run for run in mlflow_runs() if "stage" not in run.data.tags)
    assert parent.info.status == "KILLED"

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        servetune("ui", f"ui.port={port}").assert_refused(f"ui.port: {port}")

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, "ui", f"ui.port={port}"], start_new_session=True) as ui:
        try:
            wait_until(listening)
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={parent.info.run_id}"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
                assert json.load(reply)["run"]["info"]["run_name"].startswith("tune")
        finally:
            os.killpg(ui.pid, signal.SIGKILL)
