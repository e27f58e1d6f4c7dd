"""kv.prefix_cache in each engine's terms, and beside the engine's own flag for it."""

from pathlib import Path

import pytest
import yaml

from servetune.tuner.backends.servers.launch import program_of
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS, export_for

# Whether each caches under these settings. All do by default.
CACHES = {
    "vllm": lambda settings: not settings.get("no-enable-prefix-caching"),
    "sglang": lambda settings: not settings.get("disable-radix-cache"),
    "trtllm": lambda settings: settings["kv_cache_config"]["enable_block_reuse"],
    "servetune": lambda settings: settings["kv"]["prefix_cache"],
}
TELLS_CACHED_TOKENS = {"vllm": "enable-prompt-tokens-details", "sglang": "enable-cache-report"}
OWN_FLAGS = [
    ("vllm", "+backend.args.enable-prefix-caching=true", "+backend.args.enable_prefix_caching=false"),
    ("vllm", "backend.flags=--enable-prefix-caching", "backend.flags=--no-enable-prefix-caching"),
    ("sglang", "+backend.args.disable-radix-cache=false", "+backend.args.disable-radix-cache=true"),
    (
        "trtllm",
        "+backend.args.kv_cache_config.enable_block_reuse=true",
        "+backend.args.kv_cache_config={enable_block_reuse:false}",
    ),
]


@pytest.mark.parametrize("name", EXPORTERS)
def test_an_export_follows_the_setting_that_was_measured(name, modelled, servetune):
    sides = ["compare.key=kv.prefix_cache", "compare.values=[false,true]", "compare.repeats=2"]
    modelled("compare", *sides, "out=run")
    for side, is_on in enumerate((False, True)):
        export = ["export.from=run", f"export.target={name}", f"export.config=side-{side}", f"out={side}"]
        assert servetune("export", *export).code == 0
        assert CACHES[name](yaml.safe_load(Path(f"{side}/{name}.yaml").read_text())) is is_on


@pytest.mark.parametrize("base", ["export", "stock"])
@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm"])
def test_a_started_server_caches_and_tells_its_hits(name, base, configs):
    (config,) = configs(f"backend={name}", f"backend.base={base}", "draft=none", "kv.prefix_cache=true")
    settings = program_of(Deployment(config, None, "none")).settings
    assert CACHES[name](settings) is True
    assert name not in TELLS_CACHED_TOKENS or settings[TELLS_CACHED_TOKENS[name]] is True


@pytest.mark.parametrize("base", ["export", "stock"])
@pytest.mark.parametrize(("name", "on", "off"), OWN_FLAGS)
def test_a_flag_that_contradicts_the_key_is_refused_or_named(name, on, off, base, configs, servetune):
    engine = [f"backend={name}", f"backend.base={base}", "draft=none"]

    def is_named(*overrides):
        (config,), exporter = configs(*engine, *overrides), EXPORTERS[name]
        caveats = export_for(exporter, Deployment(config, None, "none"), exporter.newest).caveats
        return "though kv.prefix_cache is off" in " ".join(caveats)

    assert [is_named(on), is_named(off), is_named(on, "kv.prefix_cache=true")] == [True, False, False]
    servetune("measure", *engine, off, "kv.prefix_cache=true").assert_refused("turns off the cache")
