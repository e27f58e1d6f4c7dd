"""From the command line and config files to the config that runs."""

import json
import random
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from folders import ROOT
from servetune.tuner.base.text import flatten, quoted
from servetune.tuner.config.tree import OPEN_SECTIONS
from servetune.tuner.config.validation import EXPECTED

CONF = files("servetune.conf")


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["graphs.batch_size=[1]"], ["graphs.batch_size:", "Did you mean graphs.batch_sizes?"]),
        (["+graphs.colour=red"], ["graphs.colour: there is no such key"]),
        (["+nothing.here=1"], ["nothing.here: there is no such key"]),
        (["-m", "nothing=1,2"], ["nothing: there is no such key"]),
        *(
            ([f"graphs.batch_sizes={sizes}"], ["graphs.batch_sizes:", "whole numbers from 1"])
            for sizes in ("[0,1]", "[2,-4]", "[1.5]", "[2.0]", "[a]", "[true]", "8", "[100000]", "null")
        ),
        (["gemm.backend=cutlass"], ["gemm.backend: 'cutlass'", "auto, native, triton"]),
        (["model.quantization=int4"], ["model.quantization:", "none, fp8, mxfp8"]),
        (["model=gpt5"], ["model: 'gpt5'", "qwen3_8b"]),
        (["workload.requests=0"], ["workload.requests: 0", "auto, or a whole number"]),
        (["engine.max_batch=many"], ["engine.max_batch: 'many'"]),
        (["workload.temperature=nan"], ["workload.temperature:"]),
        (["graphs.padding=maybe"], ["true or false"]),
        (["draft=eagle3"], ["draft.path"]),
        (["draft.length=-1"], ["draft.length: -1"]),
        (["fault=gremlins"], ["fault:", "drop_draft_kv"]),
        (["draft=none", "gates.min_acceptance_length=3"], ["gates.min_acceptance_length needs a draft"]),
        (["gates.min_choice_accuracy=0.5"], ["probes.multiple_choice"]),
        (["gates.reference=absent"], ["gates.reference:", "absent/reference.json cannot be read"]),
        (["gates.record=new", "fault=drop_draft_kv"], ["gates.record:", "fault"]),
        (["workload=file"], ["workload.path"]),
        (["workload=gsm8k", "workload.path=x.jsonl"], ["workload=file"]),
        (["workload.path=absent.jsonl"], ["absent.jsonl cannot be read"]),
        (["gemm.tiles=absent.json"], ["gemm.tiles:", "absent.json cannot be read"]),
        (["parallel.tp=4", "parallel.ep=3"], ["parallel.ep must divide", "1, 2, 4"]),
        (["workload.replay=true"], ["workload.replay needs a file"]),
        (["backend=openai"], ["needs backend.url"]),
        (["backend.url=localhost:8000"], ["backend.url:", "http://HOST:8000"]),
        (["backend.url=http://me:secret@host"], ["backend.url: 'http://***@host'", "SERVETUNE_API_KEY"]),
        (["backend.flags=--enforce-eager"], ["backend.flags has no effect", "backend=vllm"]),
        (["backend=vllm", "backend.flags=--name 'open"], ["backend.flags:", "every quote closed"]),
        (["backend=vllm", "backend.command=no-such-vllm serve"], ["no-such-vllm is not on the PATH"]),
        (["backend=vllm", "backend.version=0.9"], ["backend.version: vLLM 0.9 is too old"]),
        (["backend=vllm", "arm=disaggregated"], ["no disaggregated roles", "backend.url"]),
        (["backend=vllm", "gates.max_memory_gb=3"], ["gates.max_memory_gb is not supported on a server"]),
        (["backend=vllm", "gates.min_choice_accuracy=0"], ["gates.min_choice_accuracy is not supported"]),
        (["backend=sglang", "fault=drop_draft_kv"], ["fault: only the built-in runtime"]),
        (["graphs=3"], ["graphs"]),
        (["~graphs.padding"], ["graphs.padding is missing"]),
        (["format=3"], ["newer servetune"]),
        (["graphs.batch_sizes=1,2"], ["Ambiguous", "as a list"]),
        (["graphs.batch_sizes=[1,"], ["The config cannot be read"]),
        (["seed=${nowhere}"], ["nowhere"]),
        (["--config-name", "absent"], ["absent", "--config-dir"]),
        (["--config-dir", "absent"], ["absent is not a folder"]),
        (["home=/dev/null/x"], ["home: /dev/null"]),
    ],
    ids=str,
)
def test_bad_input_gets_one_message_and_writes_nothing(arguments, fragments, servetune):
    servetune("measure", *arguments).assert_refused(*fragments)
    assert not any(Path().iterdir())


def test_unknown_command(servetune):
    servetune("tnue").assert_refused("'tnue'", "tune, measure")


def test_broken_yaml_names_its_file_and_line(servetune):
    Path("mine.yaml").write_text("defaults: [config, _self_]\ngraphs:\n  padding: [\n")
    servetune("measure", "--config-dir", ".", "--config-name", "mine").assert_refused("mine.yaml", "line 4")


def test_the_environment_overrides_the_backend(configs, servetune, monkeypatch):
    monkeypatch.setenv("SERVETUNE_GEMM_BACKEND", "native")
    assert configs("gemm.backend=triton")[0].gemm.backend == "native"
    monkeypatch.setenv("SERVETUNE_GEMM_BACKEND", "fastest")
    servetune("measure").assert_refused("SERVETUNE_GEMM_BACKEND: 'fastest'")


def test_auto_follows_the_device_and_the_model(configs):
    (cpu,), (gpu,) = configs(), configs(device="cuda")
    assert (cpu.workload.requests, cpu.workload.max_tokens, cpu.search.trials) == (8, 32, 8)
    assert (gpu.workload.requests, gpu.workload.max_tokens, gpu.model.dtype) == (200, 512, "bfloat16")
    assert (cpu.workload.name, cpu.draft.name, gpu.kv.dtype) == ("gsm8k", "gqa", "bfloat16")
    assert configs("model=qwen3_8b")[0].draft.name == configs("model.path=a/b")[0].draft.name == "none"
    assert configs("workload=mt_bench", device="cuda")[0].workload.requests == 80
    assert configs("model=qwen3_8b", "model.random_weights=true")[0].workload.name == "synthetic"
    assert configs("engine.max_batch=20")[0].graphs.batch_sizes == (1, 2, 4, 8, 16, 20)


@pytest.mark.thorough
def test_every_group_option_composes(configs):
    Path("p.jsonl").write_text('{"prompt": "hi"}')
    options = [(g.name, o.name[:-5]) for g in CONF.iterdir() if g.is_dir() for o in g.iterdir()]
    needs = {"file": ["workload.path=p.jsonl"], "eagle3": ["draft.path=some/head"]}
    needs["openai"] = ["backend.url=http://127.0.0.1:8000"]
    for group, option in (pair for pair in options if pair[0] != "__pycache__"):
        assert configs(f"{group}={option}", *needs.get(option, []))


def test_the_head_swap_preset_sweeps_arms_and_heads(configs):
    jobs = [(job.arm.name, job.draft.name) for job in configs("experiment=head_swap")]
    assert jobs == [(arm, head) for arm in ("aggregated", "disaggregated") for head in ("mha", "gqa")]


def test_the_kv_calculator_on_minimax_m3s_heads(servetune):
    lines = servetune("kv-size").stdout.splitlines()
    assert lines[1:] == [
        "  64 KV heads: 8192 in bfloat16, 4096 in FP8",
        "   4 KV heads: 512 in bfloat16, 256 in FP8",
    ]
    assert "4 KV heads: 512 in" in servetune("kv-size", "kv_size.tp=8").stdout
    servetune("kv-size", "kv_size.tp=3").assert_refused("kv_size.tp")


def test_every_key_has_a_default_and_is_documented():
    defaults = yaml.safe_load(CONF.joinpath("base.yaml").read_text())
    del defaults["hydra"]
    assert {*flatten(defaults), *(section.rstrip(".") for section in OPEN_SECTIONS)} == set(EXPECTED)
    manual = (ROOT / "docs/configuration.md").read_text()
    assert set(EXPECTED) - set(re.findall(r"`([\w.]+)`", manual)) == set()


@pytest.mark.parametrize("name", ["données", "run(1)", "a b", "it's", "007", "a,b", "x=y", "back\\"])
def test_paths_need_no_quoting(name, configs):
    assert configs(f"out={name}")[0].out == Path(name).resolve()


def test_home_may_start_with_a_tilde(configs):
    assert configs("home=~/tuning")[0].home == Path.home().resolve() / "tuning"


def test_quoting_survives_hydras_parser():
    rng, parser = random.Random(0), OverridesParser.create()
    for _ in range(500):
        text = "".join(rng.choices("a'\"\\, ", k=rng.randint(1, 6)))
        assert parser.parse_override(f"out={quoted(text)}").value() == text


def test_a_sweep_numbers_its_folders_and_takes_the_flag_anywhere(configs):
    jobs = configs("seed=1,2", "-m", "out=sweep é", "model.path=a/b,c/d")
    assert [(job.seed, job.model.path) for job in jobs] == [(1, "a/b"), (1, "c/d"), (2, "a/b"), (2, "c/d")]
    assert [job.out for job in jobs] == [Path("sweep é", str(n)).resolve() for n in range(4)]


def test_a_sweep_runs_every_job_and_exits_with_the_lowest_failure(servetune, monkeypatch):
    from servetune.tuner.commands import measure

    ran = []
    monkeypatch.setattr(measure, "run", lambda invocation: ran.append(1 / invocation.given.as_given("seed")))
    assert servetune("measure", "-m", "seed=-1,1").code == 2
    assert servetune("measure", "-m", "seed=-1,0,2").code == 1
    assert ran == [1, 0.5]


@pytest.mark.parametrize(("earlier", "flags"), [("result.json", []), ("1/result.json", ["-m"])])
def test_an_earlier_run_is_never_overwritten(earlier, flags, servetune):
    Path("old/1").mkdir(parents=True)
    Path("old", earlier).write_text("kept")
    servetune("measure", "out=old", *flags).assert_refused("out:", "earlier run")
    assert [path.read_text() for path in Path().rglob("*") if path.is_file()] == ["kept"]


def test_a_tile_table_is_relative_to_whatever_names_it(configs):
    Path("conf/run1").mkdir(parents=True)
    Path("conf/run1/tiled.yaml").write_text("# @package _global_\ngemm: {tiles: t.json}")
    Path("conf/mine.yaml").write_text("defaults: [config, run1/tiled, _self_]")
    mine = ["--config-dir", "conf", "--config-name", "mine"]
    assert configs(*mine)[0].gemm.tiles == Path("conf/run1/t.json").resolve()
    assert configs(*mine, "gemm.tiles=t.json")[0].gemm.tiles == Path("t.json").resolve()


def test_cfg_prints_the_config(servetune):
    outcome = servetune("tune", "--cfg", "job", "model=qwen3_8b")
    assert (outcome.code, yaml.safe_load(outcome.stdout)["model"]["path"]) == (0, "Qwen/Qwen3-8B")


def imported_by(code):
    script = f"{code}\nimport json, sys; print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_help_imports_nothing_heavy_and_the_tuner_never_imports_torch():
    assert not {"hydra", "pydantic"} & imported_by("from servetune.tuner.cli import main; main(['--help'])")
    assert "torch" not in imported_by("import servetune.tuner.commands.tune")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defaults: [config, _self_]"),
        ("defaults: [config, _self_]\ndraft:\n  name:\xa0none", r"name:\xa0none"),
    ],
)
def test_a_config_file_without_defaults_or_with_a_pasted_space_names_the_cause(text, message, servetune):
    Path("mine.yaml").write_text(text, encoding="utf-8")
    servetune("measure", "--config-dir", ".", "--config-name", "mine", "home=h").assert_refused(message)
