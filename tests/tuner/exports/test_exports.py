"""Exports. tests/benchmarks/parse_exports.py hands such files to the engines' own parsers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from packaging.version import Version
from safetensors.torch import load_file

from folders import DATA
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS, export_for
from servetune.tuner.exports.heads import Head

TRTLLM_FIELDS = json.loads((DATA / "trtllm_fields.json").read_text())["fields"]
TUNED = [
    "draft.path=org/head",
    "draft.length=4",
    "graphs.batch_sizes=[4,12,32]",
    "engine.max_batch=32",
    "kv.dtype=fp8",
]
SPREAD = [
    "arm=disaggregated",
    "parallel.tp=4",
    "parallel.ep=4",
    "parallel.attention_dp=true",
    "context.attention_dp=false",
]
SCHEDULE = "draft.schedule=[[4,5],[8,3],[16,3],[32,0]]"
PADDINGS = ["compare.key=graphs.padding", "compare.values=[true,false]", "compare.repeats=2"]
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def exported(configs):
    """Each role's settings, and the caveats."""

    def export(name, *overrides, version=None, taps=None, stored_as="none", model_type="llama"):
        (config,), exporter = (
            configs(
                "draft=none" if "draft.path=org/head" not in overrides else "seed=0",
                *overrides,
                device="cuda",
            ),
            EXPORTERS[name],
        )
        deployment = Deployment(
            config, config.draft.path and Head(config.draft.path, taps), stored_as, model_type
        )
        found = export_for(exporter, deployment, Version(version) if version else exporter.newest)
        return {program.role: program.settings for program in found.programs}, " ".join(found.caveats)

    return export


def test_vllm_counts_graphs_in_tokens_before_0_34_and_in_requests_since(exported):
    (old,), (new,) = (exported("vllm", *TUNED, version=v)[0].values() for v in ("0.33.0", "0.34.0rc1"))
    assert old["compilation-config"]["cudagraph_capture_sizes"] == [20, 60, 160, 195, 260, 320, 385, 450, 515]
    assert "[32, 64, 128] are left out" in exported("vllm", *TUNED, version="0.26")[1]
    assert new["compilation-config"]["decode_cudagraph_capture_request_sizes"] == [4, 12, 32]
    assert "cudagraph_capture_sizes" not in new["compilation-config"]
    assert new["speculative-config"] == {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 4}
    assert (new["max-num-seqs"], new["max-num-batched-tokens"], new["kv-cache-dtype"]) == (
        32,
        2048 + 160,
        "fp8_e4m3",
    )
    assert "per-request-spec-decode-metrics" not in exported("vllm", *TUNED, version="0.28")[0]["aggregated"]


def test_sglang_counts_the_verified_token_among_its_drafts_and_its_limits_over_all_ranks(exported):
    roles, _ = exported("sglang", *TUNED, *SPREAD, "graphs.padding=false")
    context, generation = roles["context"], roles["generation"]
    drafting = [generation[f"speculative-{key}"] for key in ("num-steps", "eagle-topk", "num-draft-tokens")]
    assert (drafting, generation["cuda-graph-bs-decode"], generation["disable-cuda-graph-padding"]) == (
        [4, 1, 5],
        [4, 12, 32],
        True,
    )
    assert (
        generation["attn-dp-size"],
        generation["max-running-requests"],
        context["max-running-requests"],
    ) == (4, 128, 8)
    assert (
        context["disaggregation-mode"],
        context["disable-decode-cuda-graph"],
        "attn-dp-size" in context,
    ) == ("prefill", True, False)
    older = exported("sglang", *SPREAD, version="0.5.21")[0]["generation"]
    assert (older["enable-dp-attention"], older["dp-size"], "attn-dp-size" in older) == (True, 4, False)


def test_vllm_gets_ngram_drafts_by_a_method_that_takes_its_schedule(exported):
    def drafting(*overrides, version=None):
        return exported("vllm", *overrides, version=version)[0]["aggregated"].get("speculative-config")

    lookup = {"num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 8}
    assert drafting("draft=ngram") == {"method": "ngram", **lookup}
    assert drafting("draft=ngram", version="0.26") == {"method": "ngram_gpu", **lookup}
    ranges = {
        "num_speculative_tokens": 5,
        "num_speculative_tokens_per_batch_size": [[1, 4, 5], [5, 16, 3], [17, 64, 0]],
    }
    assert drafting("draft=ngram", SCHEDULE, version="0.26") == {"method": "ngram", **lookup, **ranges}
    assert drafting("draft.path=org/head", SCHEDULE) == {"method": "eagle3", "model": "org/head", **ranges}
    assert drafting("draft=ngram", "draft.length=0") is None


def test_trtllm_gets_a_schedule_by_last_batches_and_ngrams_of_the_request_alone(exported):
    (settings,) = exported("trtllm", "draft=ngram", "draft.schedule=[[4,5],[16,2]]")[0].values()
    assert_published(settings, TRTLLM_FIELDS)
    assert settings["speculative_config"] == {
        **{"decoding_type": "NGram", "max_draft_len": 5, "draft_len_schedule": {4: 5, 64: 2}},
        **{"max_matching_ngram_size": 8, "is_public_pool": False, "is_use_oldest": False},
    }


@pytest.mark.parametrize(
    ("name", "overrides", "version", "reason"),
    [
        ("vllm", ["parallel.tp=2", "parallel.attention_dp=true"], None, "under data parallelism"),
        ("sglang", [], "0.5.20", "from 1.0.1"),
        ("sglang", ["draft=ngram", "draft.path=null"], None, "only for a head"),
        ("trtllm", [], "1.3.0", "known from 1.4"),
        ("trtllm", ["draft.schedule=[[4,2],[16,3],[32,0]]"], None, "the most drafts"),
    ],
)
def test_an_engine_without_a_schedule_gets_the_length_of_the_measured_load(
    name, overrides, version, reason, exported
):
    for clients, drafts in ((8, 3), (40, 0)):
        given = "draft.path=org/head", SCHEDULE, f"workload.concurrency={clients}", *overrides
        fixed = *given, "draft.schedule=null", f"draft.length={drafts}"
        settings, caveats = exported(name, *given, version=version)
        assert settings == exported(name, *fixed, version=version)[0]
        assert (reason in caveats, f"Every batch gets {drafts} drafts" in caveats) == (True, True)


def test_sglang_gets_its_schedule_in_a_file_beside_its_config(modelled, servetune, heads):
    modelled("measure", "draft=eagle3", f"draft.path={heads / 'gqa'}", SCHEDULE, "out=run")
    assert servetune("export", "export.from=run", "export.target=sglang", "out=x").code == 0
    steps = {
        first: each["candidate_steps"]
        for first, each in json.loads(Path("x/sglang-schedule.json").read_text()).items()
    }
    assert steps == {"1": [5], "5": [3], "17": [0]}
    assert "--speculative-adaptive-config sglang-schedule.json" in Path("x/launch.sh").read_text()
    assert yaml.safe_load(Path("x/sglang.yaml").read_text())["speculative-adaptive"] is True


def test_trtllm_gets_a_file_for_each_role_and_for_the_router(exported):
    roles, _ = exported("trtllm", *TUNED, *SPREAD, taps=(2, 15, 27))
    assert roles["generation"]["cuda_graph_config"] == {"batch_sizes": [4, 12, 32], "enable_padding": True}
    assert roles["context"]["cuda_graph_config"] is None
    assert roles["generation"]["speculative_config"]["eagle3_layers_to_capture"] == [1, 14, 26]
    assert roles["router"]["context_servers"] == {"num_instances": 1, "urls": ["127.0.0.1:8001"]}
    older = exported("trtllm", *TUNED, version="1.2.1")[0]["aggregated"]["speculative_config"]
    assert older.pop("allow_advanced_sampling") is True
    assert older == {"decoding_type": "Eagle", "speculative_model_dir": "org/head", "max_draft_len": 4}


def test_minimax_m3_gets_its_sparse_block_as_the_page_and_trtllm_its_sparse_backend(exported):
    (vllm, caveats), (sglang, _), (trtllm, said) = (
        exported(name, *TUNED, *SPREAD, "kv.pages=800", model_type="minimax_m3_vl")
        for name in ("vllm", "sglang", "trtllm")
    )
    for role in ("context", "generation"):
        blocks = trtllm[role]["kv_cache_config"]["tokens_per_block"]
        assert (vllm[role]["block-size"], sglang[role]["page-size"], blocks) == (128, 128, 128)
        assert trtllm[role]["sparse_attention_config"]["algorithm"] == "minimax_m3"
        assert "trust_remote_code" not in trtllm[role]
    assert vllm["generation"]["num-gpu-blocks-override"] == 101
    assert trtllm["generation"]["sparse_attention_config"]["implementation"] == "msa"
    assert "A page of 16 tokens" in caveats
    assert "trust_remote_code" in said
    assert "sparse_attention_config" not in exported("trtllm")[0]["aggregated"]


def test_a_run_tells_its_export_which_model_it_served(servetune, checkpoints):
    model = f"model.path={checkpoints('minimax_m3_vl_text')}"
    assert (
        servetune(
            "measure", model, "workload=synthetic", "workload.max_tokens=2", "workload.requests=1", "out=run"
        ).code
        == 0
    )
    assert servetune("export", "export.from=run", "export.target=vllm", "out=x").code == 0
    assert yaml.safe_load(Path("x/vllm.yaml").read_text())["block-size"] == 128


def assert_published(settings, fields):
    kinds = {"int": int, "float": float, "bool": bool, "str": str, "list[int]": list, "other": object}
    for key, value in settings.items():
        if isinstance(published := fields[key], dict):
            assert_published(value or {}, published)
        else:
            assert (
                value in published if isinstance(published, list) else isinstance(value, kinds[published])
            ), key


@pytest.mark.parametrize("version", ["1.3.0", "1.4.0"])
@pytest.mark.parametrize(
    "overrides", [[], TUNED, [*TUNED, *SPREAD], ["graphs.batch_sizes=[]", "kv.pages=900"]], ids=str
)
def test_trtllm_gets_only_published_fields(overrides, version, exported):
    roles, _ = exported("trtllm", *overrides, version=version, taps=(2, 15, 27))
    for role in roles.keys() - {"router"}:
        assert_published(roles[role], TRTLLM_FIELDS)


@pytest.mark.parametrize("name", [name for name, exporter in EXPORTERS.items() if not exporter.is_ours])
def test_every_other_engine_pins_prefix_caching_and_says_what_it_cannot_express(name, exported):
    roles, caveats = exported(
        name,
        "model.quantization=mxfp8",
        "graphs.batch_sizes=[8,96]",
        "kv.page_size=5",
        "engine.prefill_chunk=12",
    )
    settings = roles["aggregated"]
    pinned = settings.get("no-enable-prefix-caching") or settings.get("disable-radix-cache")
    assert pinned or settings["kv_cache_config"]["enable_block_reuse"] is False
    assert "[8, 64]" in json.dumps(settings)
    assert "Tiles serve only servetune's" in caveats
    assert "[96] lie above engine.max_batch" in caveats
    assert "A page of 5 tokens" in caveats or "whole pages: 15" in caveats
    assert settings.get("quantization") == "mxfp8" or "does not quantise on load" in caveats
    assert (
        "quantization" not in exported(name, "model.quantization=mxfp8", stored_as="mxfp8")[0]["aggregated"]
    )
    if name != "trtllm":  # these turn their keys into flags
        assert not any(value is None or value is False or value == [] for value in settings.values())


def test_a_cpu_run_with_a_compact_head_exports_with_a_warning_and_the_whole_head(
    servetune, checkpoints, heads
):
    paths = [f"model.path={checkpoints('llama')}", f"draft.path={heads / 'gqa-compact'}"]
    assert servetune("measure", *paths, "workload=synthetic", "workload.max_tokens=4", "out=run").code == 0
    outcome = servetune("export", "export.from=run", "export.target=vllm", "export.version=0.30", "out=x")
    text, provenance = Path("x/vllm.yaml").read_text(), json.loads(Path("x/provenance.json").read_text())
    for shown in (text, outcome.stdout, Path("x/launch.sh").read_text()):
        assert "WARNING: This config was measured on a CPU" in shown
    assert text.startswith("# WARNING")
    assert (provenance["format"], provenance["engine"]["version"], "dtype" in yaml.safe_load(text)) == (
        1,
        "0.30",
        False,
    )
    head = yaml.safe_load(text)["speculative-config"]["model"]
    ours, full = (load_file(Path(folder, "model.safetensors")) for folder in (head, heads / "gqa"))
    assert ours.keys() == full.keys()
    assert torch.equal(ours["lm_head.weight"], full["lm_head.weight"])


def test_the_winner_or_a_point_of_the_front_is_exported_after_its_folder_has_moved(
    modelled, servetune, result
):
    modelled.set(device="Modelled GPU")
    modelled(
        "tune",
        "graphs.batch_sizes=[64]",
        "search.objective=pareto",
        "search.trials=8",
        "search.finalists=1",
        "out=run",
    )
    Path("run").rename("moved")
    for which, settings in (("best", result("moved")["best"]), ("pareto-1", result("moved")["pareto"][1])):
        outcome = servetune(
            "export", "export.from=moved", "export.target=trtllm", f"export.config={which}", f"out={which}"
        )
        written = yaml.safe_load(Path(which, "trtllm.yaml").read_text())
        assert written["cuda_graph_config"]["batch_sizes"] == settings["graphs"]["batch_sizes"] != [64]
        assert "WARNING" not in outcome.stdout
    best = yaml.safe_load(Path("moved/best.yaml").read_text())
    assert best["graphs"] == result("moved")["best"]["graphs"]


def test_what_should_not_be_deployed_is_refused(modelled, servetune):
    modelled("measure", "out=good")
    modelled("measure", "fault=drop_draft_kv", "out=faulty")
    modelled("measure", "gates.max_ttft_ms_p50=1e-9", "out=failed", code=3)
    modelled("tune", "gates.max_ttft_ms_p50=1e-9", "search.trials=1", "out=infeasible", code=3)
    modelled("compare", *PADDINGS, "gates.max_ttft_ms_p50=1e-9", "out=compared", code=3)
    modelled("measure", "-m", "seed=1", "out=sweep")
    for name, text in (("cut", "{"), ("newer", '{"format": 2}'), ("hollow", '{"format": 1}')):
        Path(name).mkdir()
        Path(name, "result.json").write_text(text)
    causes = {
        **{
            "faulty": "fault=drop_draft_kv",
            "failed": "failed the gate max_ttft_ms_p50",
            "infeasible": "no config that passes",
        },
        **{"compared": "every side", "sweep": "sweep/0", "absent": "has no result.json"},
        **{"cut": "is not JSON", "newer": "not of format 1", "hollow": "not whole"},
    }
    for folder, cause in causes.items():
        servetune("export", f"export.from={folder}", "export.target=vllm", "out=x").assert_refused(
            "export.from:", cause
        )
    good = ["export", "export.from=good", "out=x"]
    servetune(*good).assert_refused("export.target=vllm")
    servetune(*good, "export.target=tgi").assert_refused("trtllm, vllm, sglang")
    servetune(*good, "export.target=vllm", "export.version=0.3").assert_refused("vLLM 0.3 is too old")
    servetune(*good, "export.target=vllm", "export.config=pareto-0").assert_refused("has no pareto-0")
    servetune(*good, "export.target=vllm", "draft.length=5").assert_refused(
        "draft.length: an export holds what was measured"
    )
    assert not Path("x").exists()
    assert servetune(*good, "export.target=vllm").code == 0
    servetune(*good, "export.target=sglang").assert_refused("earlier run")


def test_a_run_from_before_a_key_existed_is_exported_with_its_default(modelled, servetune, result):
    modelled("measure", "out=run")
    older = result("run")
    del older["config"]["parallel"], older["config"]["kv"]["page_size"]
    Path("run/result.json").write_text(json.dumps(older))
    assert servetune("export", "export.from=run", "export.target=sglang", "out=x").code == 0
    assert yaml.safe_load(Path("x/sglang.yaml").read_text())["page-size"] == 16


@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
def test_the_launch_script_passes_a_path_as_text_and_gives_each_role_its_gpus(
    arm, modelled, servetune, tmp_path
):
    model = "org/$(touch hacked) `id`; 'x\nkey: é"
    modelled("measure", f"arm={arm}", "out=run")
    changed = [f"model.path={model}", "parallel.tp=2"]
    outcome = servetune("export", "export.from=run", "export.target=trtllm", *changed, "out=a b")
    assert "WARNING: parallel.tp=2 was not measured" in outcome.stdout
    program = tmp_path / "trtllm-serve"
    roles = 1 if arm == "aggregated" else 3
    program.write_text(
        '#!/bin/bash\nprintf "%s\\0" "$CUDA_VISIBLE_DEVICES" "$@" >$$.tmp; mv $$.tmp $$.call\n'
        f"until [ $(ls *.call | wc -l) = {roles} ]; do sleep 0.05; done\n"
    )
    program.chmod(0o755)
    subprocess.run(
        ["a b/launch.sh"], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True, timeout=60
    )
    calls = sorted(file.read_text().split("\0")[:4] for file in Path("a b").glob("*.call"))
    assert calls == (
        [["", model, "--config", "trtllm.yaml"]]
        if arm == "aggregated"
        else [
            ["", "disaggregated", "-c", "trtllm-router.yaml"],
            ["0,1", model, "--config", "trtllm-context.yaml"],
            ["2,3", model, "--config", "trtllm-generation.yaml"],
        ]
    )
    assert not list(Path().rglob("hacked"))
    assert not any("key" in yaml.safe_load(file.read_text()) for file in Path("a b").glob("*.yaml"))


@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm"])
def test_fp8_is_asked_for_on_load_and_left_to_a_checkpoint_that_has_it(name, exported):
    roles, caveats = exported(name, "model.quantization=fp8")
    assert roles["aggregated"].get("quantization") == (None if name == "trtllm" else "fp8")
    assert ("Name an FP8 one" in caveats) == (name == "trtllm")
    assert "own FP8 GEMM" in caveats
    roles, caveats = exported(name, "model.quantization=fp8", stored_as="fp8")
    assert "quantization" not in roles["aggregated"]
    assert "Name an FP8 one" not in caveats
