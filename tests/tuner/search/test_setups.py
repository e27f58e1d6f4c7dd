"""Searching precisions, under a gate, and layouts."""

import json
from itertools import groupby
from pathlib import Path

import pytest
import yaml

from server_fixtures import started
from tiny_heads import PROMPTS

QUICK = ["search.confirm_repeats=4", "search.finalists=1", "search.tile_trials=4"]
FORMATS = "+search.space.model.quantization=[none,fp8,mxfp8,nvfp4]"
GATE = "gates.min_logit_agreement=0.95"
# The factor on a run's time, and the agreement.
PRECISIONS = {"none": (1, 1.0), "fp8": (0.7, 0.94), "mxfp8": (0.8, 0.98), "nvfp4": (0.5, 0.8)}


def best():
    return yaml.safe_load(Path("run/best.yaml").read_text())


def tiny_workload(model):
    Path("p.jsonl").write_text(
        "".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in PROMPTS[:4])
    )
    return [
        f"model.path={model}",
        "workload.path=p.jsonl",
        "workload.max_tokens=6",
        "workload.ignore_eos=true",
    ]


def test_the_fastest_precision_that_passes_is_tuned_and_the_others_run_once(modelled, result):
    modelled.set(device="Modelled GPU", precisions=PRECISIONS)
    arguments = [FORMATS, GATE, *QUICK, "search.trials=10", "search.study=kept", "gemm.tiles=null"]
    outcome = modelled("tune", *arguments, "out=run")
    found = result("run")
    assert (found["verdict"], best()["model"]["quantization"]) == ("improved", "mxfp8")
    formats = [trial["model.quantization"] for trial in found["trials"]]
    assert formats == ["none", "fp8", "mxfp8", "nvfp4", *["mxfp8"] * 6]
    failing = [trial["failed_gates"] for trial in found["trials"][:4]]
    assert failing == [[], ["min_logit_agreement"], [], ["min_logit_agreement"]]
    assert found["precision"]["gate_cost"] == pytest.approx(1 - 0.5 / 0.8, abs=0.01)
    assert "model.quantization=nvfp4 is fastest, but fails" in outcome.stdout
    assert "Speed against accuracy" in Path("run/report.html").read_text()
    assert {tile["shape"]["weights"] for tile in found["tiles"]} == {"mxfp8"}
    assert json.loads(Path("run/tiles.json").read_text())["entries"]
    assert modelled.calls("load") == [*PRECISIONS, "mxfp8", "none", "mxfp8", "none"]
    by_worker = groupby(modelled.entries(), key=lambda entry: entry[0])
    assert all(len({e[3] for e in entries if e[2] == "load"}) == 1 for _, entries in by_worker)

    measured = len(modelled.calls("measure"))
    modelled("tune", *arguments, "out=again")
    assert len(modelled.calls("measure")) == measured
    assert [trial["name"] for trial in result("again")["trials"]] == [
        trial["name"] for trial in found["trials"]
    ]


def test_a_failing_precision_gets_no_second_layout_and_a_failing_default_loses(modelled, result):
    modelled.set(precisions=PRECISIONS)
    space = ["+search.space.model.quantization=[fp8,none]", "+search.space.parallel.tp=[1,2]"]
    modelled("tune", "model.quantization=nvfp4", *space, GATE, *QUICK, "search.only_space=true", "out=run")
    tried = [(trial["model.quantization"], trial["parallel.tp"]) for trial in result("run")["trials"]]
    assert tried == [("nvfp4", 1), ("fp8", 1), ("none", 1), ("none", 2)]
    assert (best()["model"]["quantization"], best()["parallel"]["tp"]) == ("none", 1)


def test_if_every_precision_fails_nothing_is_tuned(modelled, result):
    modelled.set(device="Modelled GPU", precisions=PRECISIONS)
    space = "+search.space.model.quantization=[nvfp4]"
    modelled("tune", "model.quantization=fp8", space, GATE, *QUICK, "out=run", code=3)
    assert (len(result("run")["trials"]), modelled.calls("tile"), modelled.calls("sizes")) == (2, [], [])


@pytest.mark.parametrize(
    "arguments",
    [
        [FORMATS],
        [FORMATS, "gates.min_logit_agreement=0"],
        ["+search.space.kv.dtype=[auto,fp8]", "gates.max_ttft_ms_p99=100"],
        ["+search.space.gemm.activations=[bf16,mxfp8]"],
        ["+search.space.backend.args.kv-cache-dtype=[fp8]", *started()],
        ["+search.space.backend.args.kv_cache_config=[{dtype:fp8}]", *started("trtllm")],
    ],
)
def test_a_search_over_precisions_needs_a_gate(arguments, servetune):
    servetune("tune", *arguments).assert_refused("changes the model's answers", "accuracy gate")


def test_too_few_trials_for_the_setups_are_named(modelled, result):
    modelled.set(precisions=PRECISIONS)
    modelled("tune", FORMATS, GATE, *QUICK, "search.trials=2", "out=run")
    assert [warning["code"] for warning in result("run")["warnings"]] == ["setups_untried"]


def test_an_engines_own_flag_for_ranks_is_refused(ask):
    flag = "+search.space.backend.args.tensor-parallel-size=[1,2]"
    ask("tune", *started(), flag, code=2).assert_refused("would not count those GPUs", "parallel.tp")


@pytest.mark.thorough
def test_on_an_engine_a_precision_is_scored_once_and_one_that_fails_is_dropped(ask, result, checkpoints):
    Path("eval.jsonl").write_text('{"prompt": "a", "answer": "100"}\n' * 4)
    behaviour = started(step_s=0.3, effects={"quantization=fp8": 0.3}, garbles={"quantization": "fp8"})
    space = ["+search.space.model.quantization=[none,fp8,nvfp4]", "+search.space.backend.args.gear=[1,2]"]
    gate = ["probes.eval=eval.jsonl", "probes.scorer=contains", "gates.min_eval_accuracy=0.5"]
    small = [
        "workload.requests=4",
        "workload.max_tokens=2",
        "probes.eval_max_tokens=2",
        "search.confirm_repeats=2",
    ]
    Path("p.jsonl").write_text('{"prompt_token_ids": [1, 2]}\n' * 4)
    ask(
        "tune",
        f"model.path={checkpoints('llama')}",
        *behaviour,
        *space,
        *gate,
        *small,
        "search.only_space=true",
    )
    found = result("run")
    in_fp8 = [trial for trial in found["trials"] if trial["model.quantization"] == "fp8"]
    assert [trial["failed_gates"] for trial in in_fp8] == [["min_eval_accuracy"]]
    assert (len(found["trials"]), best()["model"]["quantization"]) == (4, "auto")
    assert found["precision"]["gate_cost"] > 0.3
    assert "gets the same settings" in found["refused"][0]["failure"]


@pytest.mark.thorough
def test_real_precisions_are_held_to_the_unquantised_model(servetune, checkpoints, result):
    arguments = [
        FORMATS,
        "+search.space.kv.dtype=[auto,fp8]",
        "search.only_space=true",
        "search.confirm_repeats=2",
    ]
    outcome = servetune(
        "tune", *tiny_workload(checkpoints("llama")), *arguments, "gates.min_logit_agreement=1", "out=run"
    )
    assert outcome.code == 0, outcome.stderr
    found = result("run")
    judged = {tuple(each["settings"].values()): each for each in found["precision"]["judged"]}
    assert len(judged) == len(found["trials"]) == 8
    assert (judged["none", "float32"]["passed"], judged["nvfp4", "fp8"]["passed"]) == (True, False)
    assert judged[found["best"]["model.quantization"], found["best"]["kv.dtype"]]["passed"]


@pytest.mark.thorough
def test_every_legal_layout_runs_on_gloo_ranks_and_the_others_are_named(servetune, checkpoints, result):
    space = [
        "+search.space.parallel.tp=[1,2,3]",
        "+search.space.parallel.ep=[1,2]",
        "+search.space.parallel.attention_dp=[false,true]",
    ]
    quick = ["search.only_space=true", "search.confirm_repeats=2", "search.finalists=1"]
    outcome = servetune("tune", *tiny_workload(checkpoints("qwen3_moe")), *space, *quick, "out=run")
    assert outcome.code == 0, outcome.stderr
    found = result("run")

    def layout(trial):
        return tuple(trial[f"parallel.{key}"] for key in ("tp", "ep", "attention_dp"))

    ran = {layout(trial): trial["metrics"] for trial in found["trials"]}
    assert set(ran) == {(1, 1, False), (2, 1, False), (2, 1, True), (2, 2, False), (2, 2, True)}
    assert all(m["output_tok_s_per_gpu"] == m["output_tok_s"] / tp for (tp, _, _), m in ran.items())
    reasons = {layout(trial): trial["failure"] for trial in found["refused"]}
    assert len(reasons) == 12 - 5
    assert "must divide parallel.tp=3" in reasons[3, 2, False]
    assert "does not divide the model" in reasons[3, 1, False]
    assert "attention DP changes nothing" in reasons[1, 1, True]
    assert "does not divide the model" in outcome.stdout


@pytest.mark.thorough
def test_the_context_role_follows_a_searched_layout_and_one_too_large_is_not_loaded(
    servetune, checkpoints, result
):
    space = ["+search.space.arm=[aggregated,disaggregated]", "+search.space.parallel.tp=[1,2]"]
    quick = ["search.only_space=true", "search.confirm_repeats=2", "search.finalists=1"]
    dense = "+search.space.parallel.ep=[1,2]"
    assert servetune("tune", *tiny_workload(checkpoints("llama")), *space, dense, *quick, "out=run").code == 0
    found = result("run")
    ran = {(trial["arm.name"], trial["parallel.tp"]): trial for trial in found["trials"]}
    assert len(ran) == len(found["trials"]) == 4
    assert ran["disaggregated", 2]["pinned"] == {"context.tp": 2}
    assert ran["disaggregated", 2]["metrics"]["transfer_bytes"] > 0
    assert any("no experts" in trial["failure"] for trial in found["refused"])
