"""backend=servetune: our own server, started from its export."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from folders import SUPPORT
from servetune.tuner.processes.visible_gpus import VisibleGpu
from tiny_heads import PROMPTS, TOKENS

STAND_IN = [
    "backend=servetune",
    f"backend.command={shlex.join([sys.executable, str(SUPPORT / 'own_server_stand_in.py')])}",
]


def starts(run="run"):
    """What the stand-in was given at each."""
    logs = sorted(Path(run, "servers").glob("*/server.log"), key=lambda log: int(log.parent.name))
    return [json.loads(log.read_text().splitlines()[0]) for log in logs]


def test_keys_that_mean_nothing_for_it_are_refused(ask):
    for key, why in {
        "+backend.args.max-num-seqs=8": "takes this config's keys",
        "backend.base=stock": "are this config's",
        "+search.space.backend.args.max-num-seqs=[8]": "takes this config's keys",
    }.items():
        ask("tune", "backend=servetune", key, code=2).assert_refused(why)


@pytest.mark.thorough
def test_tune_varies_our_own_keys_on_it(ask, result):
    space = ["search.only_space=true", "+search.space.arm.name=[disaggregated]"]
    ask("tune", *STAND_IN, *space, "search.trials=2", "search.confirm_repeats=2", "workload.requests=4")
    assert [start["config"]["arm"]["name"] for start in starts()[:2]] == ["aggregated", "disaggregated"]
    assert yaml.safe_load(Path("run/best.yaml").read_text())["backend"]["base"] == "export"
    assert "changes" not in result("run")


@pytest.mark.thorough
def test_a_trial_with_a_higher_batch_limit_starts_with_graphs_for_it(ask):
    limits = ["engine.max_batch=4", "search.max_batches=[2,16]", "search.prefill_chunks=[]", "draft=none"]
    quick = ["search.trials=3", "search.confirm_repeats=2", "workload.requests=4", "workload.max_tokens=2"]
    ask("tune", *STAND_IN, *limits, *quick)
    configs = [start["config"] for start in starts()[:3]]
    lists = {config["engine"]["max_batch"]: config["graphs"]["batch_sizes"] for config in configs}
    assert lists == {4: [1, 2, 4], 2: [1, 2, 4], 16: [1, 2, 4, 8, 16]}


@pytest.mark.thorough
def test_it_confirms_a_shortlist_on_the_tuned_tiles_and_can_take_the_gpus_lock(
    ask, modelled, monkeypatch, tmp_path
):
    monkeypatch.setenv("SERVETUNE_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(
        "servetune.tuner.backends.servers.backend.visible_gpus", lambda: [VisibleGpu("0", "GPU")]
    )
    modelled.set(device="Modelled GPU", gpu_id="0")
    quick = ["search.trials=1", "search.tile_trials=4", "search.confirm_repeats=2", "workload.max_tokens=8"]
    quick += ["search.where=shortlist", "model.path=model", "model.quantization=mxfp8", "gemm.tiles=null"]
    outcome = modelled("tune", *STAND_IN, *quick, "out=run")
    assert [bool(start["tiles"]) for start in starts()] == [False, True, True, False]
    assert "tiles_unused" not in outcome.stderr


@pytest.mark.thorough
def test_it_accepts_what_our_runtime_does_in_the_other_arm(servetune, checkpoints, heads, result):
    Path("p.jsonl").write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in PROMPTS))
    tiny = [
        f"model.path={checkpoints('llama')}",
        "model.dtype=float32",
        f"draft.path={heads / 'gqa-compact'}",
    ]
    tiny += ["workload.path=p.jsonl", f"workload.max_tokens={TOKENS}", "workload.ignore_eos=true"]
    assert servetune("measure", *tiny, "out=own").code == 0
    over_http = ["backend=servetune", "arm=disaggregated", "+backend.env.SERVETUNE_API_KEY=not-a-real-key"]
    outcome = servetune("measure", *tiny, *over_http, "gates.reference=own", "out=run")
    assert outcome.code == 0, outcome.stderr
    own, served = result("own"), result("run")
    assert (served["provisional"], served["warnings"]) == (False, [])
    assert served["metrics"]["acceptance_length"] == pytest.approx(own["metrics"]["acceptance_length"])
    ours, theirs = (
        [json.loads(line)["output_token_ids"] for line in Path(run, "outputs.jsonl").read_text().splitlines()]
        for run in ("own", "run")
    )
    assert ours == theirs
    assert not any(
        b"not-a-real-key" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file()
    )
