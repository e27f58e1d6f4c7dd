"""Warnings, and results that must not say the wrong thing about a checkpoint or a side."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file

import mock_engine
from fp8_producers import by_compressed_tensors
from tiny_models import edit_json, reference_model, transformers_greedy

pytestmark = pytest.mark.thorough

SHORT = ["workload=synthetic", "workload.requests=2", "workload.prompt_tokens=12", "workload.max_tokens=6"]


def codes(found):
    return [warning["code"] for warning in found["warnings"]]


def test_a_warning_reaches_the_terminal_the_result_the_report_and_mlflow(
    servetune, checkpoints, result, mlflow_runs
):
    model = [f"model.path={checkpoints('llama')}", *SHORT]
    assert "Warning" not in servetune("measure", *model, "out=clean").stderr
    assert result("clean")["warnings"] == []
    outcome = servetune(
        "compare", *model, "compare.key=gemm.backend", "compare.values=[native,auto]", "out=run"
    )
    (warning,) = result("run")["warnings"]
    assert (outcome.code, warning["code"]) == (0, "no_effect")
    assert f"Warning (no_effect): {warning['text']}" in outcome.stderr
    assert warning["text"] in result("run")["notes"]
    assert all("no quantised layer" in Path("run", name).read_text() for name in ("report.html", "report.md"))
    assert [
        run.data.tags["warning.no_effect"] for run in mlflow_runs() if "warning.no_effect" in run.data.tags
    ] == [warning["text"]]


@pytest.mark.parametrize(
    ("limit", "arm", "expected"),
    [(16, "aggregated", ["head_context"]), (17, "disaggregated", ["head_context"]), (18, "aggregated", [])],
)
def test_requests_past_the_heads_context_are_named(
    limit, arm, expected, servetune, checkpoints, heads, result
):
    edit_json(shutil.copytree(heads / "gqa", Path("head")) / "config.json", max_position_embeddings=limit)
    outcome = servetune(
        "measure", f"model.path={checkpoints('llama')}", "draft.path=head", f"arm={arm}", *SHORT, "out=run"
    )
    assert (outcome.code, codes(result("run"))) == (0, expected)
    assert (f"max_position_embeddings is {limit}" in outcome.stderr) == bool(expected)


@pytest.mark.parametrize(
    ("architecture", "head"), [("llama", "its own"), ("qwen2", "its own"), ("llama", "a copy")]
)
def test_a_stored_head_that_differs_is_used_although_the_config_says_tied(
    architecture, head, servetune, checkpoints, result
):
    folder = shutil.copytree(checkpoints(architecture), Path("model").resolve())
    if head == "a copy":
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = transformers_greedy(reference_model(folder), [[10, 20, 30]], 6)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    Path("p.jsonl").write_text('{"prompt_token_ids": [10, 20, 30]}')
    given = ["workload.path=p.jsonl", "workload.max_tokens=6", "workload.ignore_eos=true"]
    assert servetune("measure", "model.path=model", *given, "out=run").code == 0
    assert [json.loads(Path("run/outputs.jsonl").read_text())["output_token_ids"]] == expected
    assert codes(result("run")) == (["untied_head"] if head == "its own" else [])


@pytest.mark.parametrize(
    ("declared", "name"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
        ({"quant_method": "awq"}, "awq"),
        (
            {
                "format": "mixed-precision",
                "config_groups": {
                    "a": {"format": "nvfp4-pack-quantized"},
                    "b": {"format": "mxfp8-quantized"},
                },
            },
            "nvfp4",
        ),
        ({"format": "mixed-precision", "config_groups": {"a": {"format": "mxfp8-quantized"}}}, "mxfp8"),
        (
            {
                "format": "mixed-precision",
                "config_groups": {
                    "a": {"format": "nvfp4-pack-quantized"},
                    "b": {"format": "float-quantized"},
                },
            },
            "fp8+nvfp4",
        ),
    ],
)
def test_a_servers_checkpoint_is_recorded_in_its_own_format(declared, name, servetune, result):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"vocab_size": 500, "quantization_config": declared}))
    with mock_engine.running() as server:
        outcome = servetune(
            "measure", "model.path=model", *SHORT, "backend=vllm", f"backend.url={server.url}", "out=run"
        )
    assert outcome.code == 0, outcome.stderr
    made_with = json.loads(Path("run/reference.json").read_text())["made_with"]
    assert {
        result("run")["stored_as"],
        result("run")["config"]["model"]["quantization"],
        made_with["quantization"],
    } == {name}


@pytest.mark.parametrize(("drafts", "code"), [(3, 0), (0, 3), (1, 3), (5, 3)])
def test_a_server_that_drafts_otherwise_than_its_reference_fails_a_gate(
    drafts, code, servetune, checkpoints, result
):
    def measure(drafts, *arguments):
        with mock_engine.running(drafts=drafts) as server:
            at = ["backend=vllm", f"backend.url={server.url}", "backend.model=model"]
            work = [*SHORT, "workload.requests=8", "workload.max_tokens=40"]
            return servetune("measure", f"model.path={checkpoints('llama')}", *work, *at, *arguments)

    assert measure(3, "out=ref").code == 0
    assert measure(drafts, "gates.reference=ref", "out=run").code == code
    failed = [
        (gate["name"], gate["value"], gate["limit"]) for gate in result("run")["gates"] if not gate["passed"]
    ]
    assert failed == ([("draft_length", drafts, 3)] if code else [])


def test_a_hub_ids_commit_is_recorded_binds_a_study_and_is_held_against_a_reference(modelled, result):
    study = ["search.study=s", "search.trials=1"]
    modelled.set(commit="aaa")
    modelled("tune", *study, "out=first")
    modelled("measure", "workload=gsm8k", "out=ref")
    assert result("first")["config"]["model"]["revision"] == "aaa"
    assert yaml.safe_load(Path("first/best.yaml").read_text())["model"]["revision"] is None
    modelled.set(commit="bbb")
    modelled("tune", *study, code=None).assert_refused("model.revision was aaa and is now bbb")
    modelled("tune", *study, "model.revision=aaa")
    modelled("measure", "workload=gsm8k", "gates.reference=ref", "out=later")
    assert codes(result("later")) == ["other_revision"]
    modelled("measure", "model.path=.", "model.revision=aaa", code=None).assert_refused("needs a hub id")


def test_a_draft_length_of_0_runs_with_no_draft(servetune, checkpoints, heads, result, configs):
    drafting = [f"model.path={checkpoints('llama')}", f"draft.path={heads / 'gqa'}", *SHORT]
    assert servetune("measure", "-m", *drafting, "draft.length=0,2", "out=sweep").code == 0
    assert ["acceptance_length" in result(f"sweep/{n}")["metrics"] for n in range(2)] == [False, True]
    assert (
        servetune(
            "compare", *drafting, "compare.key=draft.length", "compare.values=[0,2]", "compare.repeats=2"
        ).code
        == 0
    )
    assert servetune("export", "export.from=sweep/0", "export.target=vllm", "out=x").code == 0
    assert "speculative-config" not in yaml.safe_load(Path("x/vllm.yaml").read_text())
    assert configs("draft=mha", "draft.length=0")[0].draft.name == "none"


@pytest.mark.parametrize(
    ("key", "values"),
    [("model.path", "[small,large]"), ("model.layers", "[1,4]"), ("model.dtype", "[bfloat16,float32]")],
)
def test_each_side_of_a_comparison_has_its_own_memory(key, values, servetune, result):
    for name, layers in (("small", 1), ("large", 4)):
        sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8, "vocab_size": 256}
        Path(name).mkdir()
        Path(name, "config.json").write_text(
            json.dumps({"model_type": "llama", "num_hidden_layers": layers, **sizes})
        )
    sides = [f"compare.key={key}", f"compare.values={values}", "compare.repeats=2", "graphs.batch_sizes=[]"]
    model = ["model.path=large", "model.random_weights=true"]
    workload = [*SHORT, "workload.requests=1", "workload.max_tokens=2", "workload.warm_up=0"]
    outcome = servetune("compare", *model, *workload, *sides, "out=run")
    assert outcome.code == 0, outcome.stderr
    less, more = (side["metrics"]["memory_gb"] for side in result("run")["sides"])
    assert more - less > 0.15  # the weights differ by 0.23 GB or more


def test_an_fp8_checkpoint_runs_as_it_is_stored(servetune, checkpoints, result, tmp_path):
    by_compressed_tensors(checkpoints("llama"), tmp_path / "fp8", "FP8_DYNAMIC")
    outcome = servetune("measure", f"model.path={tmp_path}/fp8", *SHORT, "gemm.activations=mxfp8", "out=run")
    assert outcome.code == 0, outcome.stderr
    stored = result("run")
    assert (stored["stored_as"], stored["config"]["model"]["quantization"]) == ("fp8", "fp8")
    assert codes(stored) == ["no_effect"]
    again = servetune("measure", f"model.path={tmp_path}/fp8", *SHORT, "model.quantization=mxfp8")
    again.assert_refused("stored as fp8", "second rounding")
