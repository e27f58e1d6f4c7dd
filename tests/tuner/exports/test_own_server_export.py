"""export.target=servetune: a folder that serves by itself."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import yaml

from tiny_heads import PROMPTS, TOKENS

EXPORT = ["export", "export.from=run", "export.target=servetune", "out=deploy"]
IN_THE_EXPORT = ["--config-dir", "moved", "--config-name", "servetune"]
SERVING = ("model", "draft", "arm", "parallel", "context", "engine", "kv", "graphs")


@pytest.mark.thorough
def test_it_holds_the_tuned_config_and_its_tiles_wherever_it_is_moved(modelled, servetune, configs):
    modelled.set(device="Modelled GPU")
    tuned = [
        "model.quantization=mxfp8",
        "arm=disaggregated",
        "graphs.batch_sizes=[64]",
        "context.max_batch=3",
    ]
    modelled("tune", *tuned, "search.tile_trials=2", "search.trials=3", "search.confirm_repeats=2", "out=run")
    assert servetune(*EXPORT, "serve.name='a \\${b}'", "serve.port=9000").code == 0
    (best,), table = (
        configs("--config-dir", "run", "--config-name", "best", device="cuda"),
        Path("run/tiles.json").read_text(),
    )
    shutil.rmtree("run")
    Path("deploy").rename("moved")

    (served,) = configs(*IN_THE_EXPORT, device="cuda")
    assert [getattr(served, section) for section in SERVING] == [getattr(best, name) for name in SERVING]
    assert best.graphs.batch_sizes != (64,)
    assert (served.gemm.tiles.read_text(), served.serve.name, served.serve.port) == (table, "a ${b}", 9000)
    assert (
        str(Path.cwd()) not in Path("moved/servetune.yaml").read_text() + Path("moved/launch.sh").read_text()
    )


def test_what_it_cannot_serve_is_refused(modelled, servetune, result):
    modelled("measure", "out=run")
    servetune(*EXPORT, "export.target=vllm", "serve.port=9000").assert_refused(
        "is for export.target=servetune"
    )
    stored = result("run")
    stored["config"]["model"]["quantization"] = "awq"
    Path("run/result.json").write_text(json.dumps(stored))
    servetune(*EXPORT).assert_refused("cannot serve awq weights")
    assert not Path("deploy").exists()


@pytest.mark.thorough
def test_it_serves_from_another_folder_with_the_runs_home_gone(servetune, checkpoints, heads, tmp_path):
    shutil.copytree(heads / "gqa-compact", "home/head")
    Path("p.jsonl").write_text(json.dumps({"prompt_token_ids": PROMPTS[0]}) + "\n")
    workload = ["workload.path=p.jsonl", f"workload.max_tokens={TOKENS}", "workload.ignore_eos=true"]
    served = [f"model.path={checkpoints('llama')}", "model.dtype=float32", "draft.path=home/head"]
    assert servetune("measure", *served, *workload, "home=home", "out=run").code == 0
    measured = json.loads(Path("run/outputs.jsonl").read_text())
    rounds = json.loads(Path("run/reference.json").read_text())["requests"][0]["rounds"]
    assert "launch.sh model.path=FOLDER" in " ".join(servetune(*EXPORT, "serve.name=mine").stderr.split())
    folder = Path(shutil.move("deploy", tmp_path / "another machine"))
    for gone in ("home", "run"):
        shutil.rmtree(gone)
    Path("p.jsonl").unlink()
    assert yaml.safe_load((folder / "servetune.yaml").read_text())["draft"]["path"] == "./head"

    path = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    launch = [folder / "launch.sh", "serve.port=0"]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, text=True, env=os.environ | path) as server:
        try:
            (url,) = re.findall(r"http://\S+/v1", server.stdout.readline())
            body = {"model": "mine", "prompt": PROMPTS[0], "max_tokens": TOKENS, "temperature": 0}
            body |= {"ignore_eos": True, "return_token_ids": True}
            request = Request(
                f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urlopen(request) as response:
                reply = json.load(response)
        finally:
            server.terminate()
    assert reply["choices"][0]["token_ids"] == measured["output_token_ids"]
    accepted = reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]
    assert (accepted, server.returncode) == (sum(count for _, count, _ in rounds), 0)
