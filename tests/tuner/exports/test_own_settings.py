"""backend.args and backend.env, on top of our export or of the engine's stock defaults."""

import pytest

from servetune.tuner.backends.servers.launch import program_of
from servetune.tuner.exports.changes import changes_between
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS


@pytest.fixture
def program(configs):
    def of(name, *overrides):
        (config,) = configs(f"backend={name}", "model.path=org/model", *overrides, device="cuda")
        return program_of(Deployment(config, None, "none"))

    return of


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("vllm", "enforce-eager=true", ["--enforce-eager"]),
        ("vllm", "async-scheduling=false", ["--no-async-scheduling"]),
        ("vllm", "disable-log-stats=false", []),
        ("sglang", "enable-torch-compile=false", []),
        ("vllm", "cudagraph-capture-sizes=[1,2]", ["--cudagraph-capture-sizes", "1", "2"]),
        ("vllm", "hf-overrides={a:{b:true}}", ["--hf-overrides", '{"a": {"b": true}}']),
        ("vllm", "hf-overrides.a='x y'", ["--hf-overrides", '{"a": "x y"}']),
        ("trtllm", "max_batch_size=8", ["--max_batch_size", "8"]),
        ("vllm", "block-size=null", []),
    ],
)
def test_a_value_becomes_the_words_that_the_engine_takes(name, given, words, program):
    assert list(program(name, f"+backend.args.{given}").arguments) == [*program(name).arguments, *words]


def test_a_flag_takes_the_place_of_our_setting_and_mappings_merge(program):
    flags = ["max_num_seqs=8", "enable-prefix-caching=true", "compilation-config.cudagraph_mode=PIECEWISE"]
    ours, theirs = program("vllm"), program("vllm", *(f"backend.args.{flag}" for flag in flags))
    assert ours.settings.keys() - theirs.settings.keys() == {
        "max-num-seqs",
        "no-enable-prefix-caching",
        "compilation-config",
    }
    assert theirs.flags["compilation-config"] == ours.settings["compilation-config"] | {
        "cudagraph_mode": "PIECEWISE"
    }
    in_its_file = program("trtllm", "+backend.args.kv_cache_config.tokens_per_block=64").settings[
        "kv_cache_config"
    ]
    assert (in_its_file["tokens_per_block"], in_its_file["enable_block_reuse"]) == (64, False)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("vllm", {"model", "host", "port"}),
        ("sglang", {"model-path", "host", "port", "enable-metrics"}),
        ("trtllm", {"kv_cache_config", "return_perf_metrics"}),
    ],
)
def test_the_stock_base_holds_only_the_model_and_what_was_asked_for(name, keys, program):
    assert program(name, "backend.base=stock").settings.keys() == keys
    assert "fp8" in str(program(name, "backend.base=stock", "kv.dtype=fp8").settings)


def test_the_changes_are_those_of_the_command_line(program):
    before = program("sglang", "backend.base=stock", "+backend.args={a:1,b:true,c:2}", "+backend.env.X=1")
    after = program(
        "sglang", "backend.base=stock", "+backend.args={a:'x y',b:false,c:2}", "+backend.env.Y=true"
    )
    changes = changes_between(before, after, EXPORTERS["sglang"])
    assert (changes.flags, changes.variables, changes.removed) == ("--a 'x y'", {"Y": "1"}, ["--b", "X"])
