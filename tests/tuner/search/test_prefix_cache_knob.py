"""The prefix cache as a knob of `tune`, and as a variable of `diagnose`."""

import json
from pathlib import Path

import pytest
import yaml

from server_fixtures import started
from servetune.tuner.search.serving import knobs
from servetune.tuner.search.serving.shared_prefixes import reusable_share
from servetune.tuner.trials.measurement import RequestRecord
from tiny_heads import PROMPTS

QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.trials=6"]
STALE = ["fault=stale_draft_page", "kv.prefix_cache=true"]


def test_the_reusable_share_counts_whole_pages_of_earlier_prompts_and_answers():
    def share(*requests):
        records = [RequestRecord(prompt, output, n, n, n) for n, (prompt, output) in enumerate(requests)]
        return reusable_share(records, page_size=2) * sum(len(prompt) for prompt, _ in requests)

    first = [1, 2, 3], [4, 5]
    assert share(first, ([1, 2, 3, 9, 9], [])) == 2
    assert share(first, ([1, 2, 3, 4, 5, 6], [])) == 4
    assert share(first, ([1, 2, 3, 4], [])) == 2  # its last token is computed
    assert share(first, ([9, 9, 3, 4, 5], [])) == 0


@pytest.mark.parametrize(
    ("shared", "overrides", "tried"),
    [
        (256, [], [False, True]),
        (32, [], [False]),
        (256, ["kv.prefix_cache=false"], None),
        (32, ["kv.prefix_cache=false", "+search.space.kv.prefix_cache=[true]"], [False, True]),
    ],
)
def test_tune_tries_the_cache_where_prefixes_are_shared(shared, overrides, tried, modelled, result):
    modelled.set(shared_prefix=shared)
    modelled("tune", *QUICK, *overrides, "out=run")
    assert result("run")["space"].get("prefix_cache") == tried
    saved = yaml.safe_load(Path("run/best.yaml").read_text())["kv"]["prefix_cache"]
    assert saved == (True if tried == [False, True] else False if overrides else "auto")


def test_a_study_from_before_the_knob_goes_on_without_it(modelled, result, monkeypatch):
    modelled.set(shared_prefix=256)
    with monkeypatch.context() as earlier:
        without = [knob for knob in knobs.KNOBS if knob.name != "prefix_cache"]
        earlier.setattr("servetune.tuner.commands.tune.KNOBS", without)
        modelled("tune", *QUICK, "search.trials=2", "search.study=s", "out=run")
    modelled("tune", *QUICK, "search.study=s", "out=run")
    assert result("run")["study"]["resumed"]
    assert "prefix_cache" not in result("run")["space"]


def test_saved_configs_keep_the_prompts_of_a_comparison_and_else_follow_the_cache(modelled, configs):
    def uses_hash_ids(folder, name, *overrides):
        return configs("--config-dir", folder, "--config-name", name, *overrides)[0].workload.hash_ids

    modelled("compare", "compare.key=kv.prefix_cache", "compare.values=[false,true]", "out=sides")
    assert [uses_hash_ids("sides", name) for name in ("side-0", "side-1")] == [True, True]
    modelled("measure", "out=run")
    assert [uses_hash_ids("run", "as-run", f"kv.prefix_cache={on}") for on in (False, True)] == [False, True]


@pytest.mark.thorough
def test_a_stock_engine_stays_the_baseline_with_its_cache_on(ask, result):
    ask("tune", *started(), "kv.prefix_cache=true", "search.trials=1")
    assert result("run")["config"]["backend"]["base"] == "stock"
    assert yaml.safe_load(Path("run/servers/0/vllm.yaml").read_text())["enable-prefix-caching"]
    ask("measure", *started(), "backend.base=stock", "kv.prefix_cache=false", out="off")
    assert "leaves the engine's own cache on" in result("off")["warnings"][0]["text"]


@pytest.mark.thorough
def test_diagnose_names_the_cache_and_tune_leaves_it_off(modelled, result):
    modelled.set(shared_prefix=256)
    modelled("diagnose", "draft=gqa", *STALE, "out=run")
    found = result("run")
    assert (found["conditions"], found["remedy"]) == (["kv.prefix_cache"], ["kv.prefix_cache=false"])
    modelled("tune", "draft=gqa", STALE[0], *QUICK, "out=tuned")
    cached = [trial for trial in result("tuned")["trials"] if trial["prefix_cache"]]
    assert cached
    assert all("acceptance_length" in trial["failed_gates"] for trial in cached)
    assert result("tuned")["best"]["prefix_cache"] is False
    assert yaml.safe_load(Path("tuned/best.yaml").read_text())["kv"]["prefix_cache"] is False  # for `serve`


@pytest.mark.thorough
def test_diagnose_names_the_cache_of_our_runtime(servetune, checkpoints, heads, result):
    """Before each prompt come others that part from it at each token, and leave all its slots stale."""
    parting = [
        [*prompt[:end], prompt[end] ^ 1] for end in range(1, 30) for prompt in PROMPTS if end < len(prompt)
    ]
    rows = [{"prompt_token_ids": tokens, "max_tokens": 1} for tokens in parting]
    rows += [{"prompt_token_ids": tokens, "max_tokens": 12} for tokens in PROMPTS]
    Path("p.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    tiny = [f"model.path={checkpoints('llama')}", "model.dtype=float32", f"draft.path={heads / 'gqa'}"]
    tiny += ["workload.path=p.jsonl", "workload.ignore_eos=true", "workload.concurrency=5"]
    pages = ["kv.page_size=1", "context.page_size=1"]
    outcome = servetune("diagnose", *tiny, *STALE, *pages, "graphs.batch_sizes=[]", "out=run")
    assert outcome.code == 0, outcome.stderr
    assert result("run")["conditions"] == ["kv.prefix_cache"], outcome.stdout
