"""Prompts that share their starts, and the hit rate that a cold cache gives them."""

import random
from itertools import takewhile
from operator import eq
from pathlib import Path

import pytest

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.workloads import build_conversations, prompts_digest
from traffic_files import FORMATS, built, byte_model, codes, save

CACHE, BLOCK = "kv.prefix_cache=true", 32
ONE_BY_ONE = (f"workload.hash_block={BLOCK}", "workload.replay=false", "workload.concurrency=1")


def trace(seed, count=12):
    """Each row goes on from a part of an earlier one, and ends in a block of its own."""
    rng, paths, unused = random.Random(seed), [[]], iter(range(10**6))
    for _ in range(count):
        path = rng.choice(paths)[:-1]
        paths.append(path[: rng.randint(0, 4)] + [next(unused) for _ in range(rng.randint(1, 3))])
    return [
        {"timestamp": 50 * n, "input_length": BLOCK * len(ids) - rng.randrange(BLOCK), "output_length": 2}
        | {"hash_ids": ids}
        for n, ids in enumerate(paths[1:])
    ]


def shared(first, second):
    return len(list(takewhile(bool, map(eq, first, second))))


def implied_hits(rows):
    """The tokens of each row that an earlier one had."""
    ids = [row["hash_ids"] for row in rows]
    return [BLOCK * max((shared(own, other) for other in ids[:n]), default=0) for n, own in enumerate(ids)]


ROWS = trace(0)
IMPLIED = sum(implied_hits(ROWS)) / sum(row["input_length"] for row in ROWS)


@pytest.mark.parametrize("suffix", FORMATS)
def test_prompts_share_just_the_blocks_that_their_ids_do(suffix, configs):
    rows, model = trace(suffix, 40), byte_model()
    model.vocab_size = 10**9  # so that none agree by chance
    conversations, notices = built(configs, rows[::-1], CACHE, ONE_BY_ONE[0], suffix=suffix, model=model)
    pairs = [(row, each.opening.prompt) for row, each in zip(rows, conversations, strict=True)]
    assert codes(notices) == []
    for n, (row, prompt) in enumerate(pairs):
        assert len(prompt) == row["input_length"]
        for other, its_prompt in pairs[:n]:
            assert shared(prompt, its_prompt) == BLOCK * shared(row["hash_ids"], other["hash_ids"])


def test_with_the_cache_off_the_prompts_are_those_of_format_1(configs):
    def digest(*overrides):
        (config,) = configs(*overrides)
        return prompts_digest(build_conversations(config.workload, byte_model(), config.seed))

    file = f"workload.path={save(Path(), 'jsonl', ROWS)}", ONE_BY_ONE[0]
    found = (
        digest(*file),
        digest("workload=synthetic", "workload.length_spread=0.5"),
        digest("workload=mt_bench"),
    )
    assert found == ("0ede72e99e1d63c9", "eda19e2f67f0eb3f", "2ea8b31c6367a24e")
    in_a_comparison = digest(*file, "compare.key=kv.prefix_cache")
    assert found[0] != digest(*file, CACHE) == digest(*file, "workload.hash_ids=true") == in_a_comparison


def test_an_id_stands_for_512_tokens_and_for_16_in_bailians_layout(configs):
    rows = [{"timestamp": n, "input_length": 600, "output_length": 1, "hash_ids": [0, n]} for n in (1, 2)]
    bailians = [row | {"chat_id": 1, "parent_chat_id": -1, "input_length": 20} for row in rows]
    found = [[each.opening.prompt for each in built(configs, given, CACHE)[0]] for given in (rows, bailians)]
    assert [shared(*prompts) for prompts in found] == [512, 16]


def test_ids_that_do_not_fit_their_lengths_are_refused_or_named(configs):
    def read(*lengths_and_ids, cache=CACHE):
        rows = [{"input_length": n, "output_length": 1, "hash_ids": ids} for n, ids in lengths_and_ids]
        return codes(built(configs, rows, cache, *ONE_BY_ONE)[1])

    assert read((70, [1])) == read((40, [1, 2]), (50, [1.0, 2.0])) == ["hash_ids"]
    assert read((32, [1, 2]), cache="kv.prefix_cache=false") == []
    with pytest.raises(BadInput, match=r"line 1 has 2 hash_ids for 32 tokens.*workload\.hash_block"):
        read((32, [1, 2]))
    with pytest.raises(BadInput, match="line 1: hash_ids 7 is not a list"):
        read((32, 7))


def test_synthetic_prompts_share_their_groups_prefix(configs, servetune):
    keys = "workload=synthetic", "workload.shared_prefix=40", "workload.prefix_groups=3"
    (config,) = configs(*keys, "workload.length_spread=0.9", "workload.requests=30")
    prompts = [each.opening.prompt for each in build_conversations(config.workload, byte_model(), 0)]
    assert all(40 <= len(prompt) <= 64 for prompt in prompts)
    assert [len({tuple(prompt[:end]) for prompt in prompts}) for end in (1, 40)] == [3, 3]
    assert len({tuple(prompt[:42]) for prompt in prompts}) > 10
    servetune("measure", *keys, "workload.prompt_tokens=39").assert_refused("Raise workload.prompt_tokens")
    servetune("measure", keys[1]).assert_refused("needs workload=synthetic")
    servetune("measure", keys[0], keys[2]).assert_refused("needs workload.shared_prefix")


@pytest.fixture
def on_the_trace(ask, result):
    def run(server, *overrides, out="run"):
        file = f"workload.path={save(Path(), 'jsonl', ROWS)}"
        ask("measure", *server.at, file, *ONE_BY_ONE, "workload.warm_up=4", *overrides, out=out)
        found = result(out)
        return found["metrics"].get("prefix_hit_rate"), [warning["code"] for warning in found["warnings"]]

    return run


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "shows_in", "runs"),
    [("vllm", "usage", 10), ("vllm", "counters", 2), ("sglang", "counters", 2), ("trtllm", "counters", 2)],
)
def test_a_servers_hit_rate_is_what_the_ids_imply_in_every_run(name, shows_in, runs, on_the_trace, engine):
    server = engine(engine=name, cache_block=16, cache_shows_in=shows_in, can_reset_cache=name == "trtllm")
    found = [on_the_trace(server, CACHE, out=f"run{number}") for number in range(runs)]
    assert 0.2 < IMPLIED < 0.8
    assert found == [(pytest.approx(IMPLIED), [])] * runs


def test_the_hit_rate_is_reported_and_tracked_and_is_0_with_the_cache_off(on_the_trace, engine, mlflow_runs):
    server = engine(drafts=0, cache_block=16)
    on_the_trace(server, CACHE)
    assert mlflow_runs()[0].data.metrics["prefix_hit_rate"] == pytest.approx(IMPLIED)
    assert "prefix cache hit rate" in Path("run/report.html").read_text()
    assert on_the_trace(server, "workload.hash_ids=true", out="off") == (0, [])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("behaviour", "overrides", "code"),
    [
        ({"engine": "trtllm"}, [CACHE], "warm_cache"),
        ({}, [CACHE, "backend=openai"], "warm_cache"),
        ({"cache_shows_in": None}, [CACHE], "no_hit_rate"),
        ({"heeds_salt": False, "cache_shows_in": "counters"}, [], "prefix_cached"),
    ],
)
def test_a_cache_that_misleads_or_hides_is_warned_of(behaviour, overrides, code, on_the_trace, engine):
    assert on_the_trace(engine(drafts=0, cache_block=16, **behaviour), *overrides)[1] == [code]


def test_a_server_that_ignores_the_salt_is_found_out(on_the_trace, engine):
    server = engine(drafts=0, cache_block=1, heeds_salt=False)
    assert on_the_trace(server, CACHE, "workload.warm_up=12")[1] == ["warm_cache"]


def test_rows_with_salts_of_their_own_share_nothing_with_each_other(ask, engine, result):
    rows = [{"prompt_token_ids": [5] * 20, "cache_salt": salt} for salt in "aba"]
    file = f"workload.path={save(Path(), 'jsonl', rows)}"
    ask("measure", *engine(drafts=0, cache_block=16).at, file, CACHE)
    assert result("run")["metrics"]["prefix_hit_rate"] == 16 / 60


@pytest.mark.thorough
def test_our_runtimes_hit_rate_is_what_the_ids_imply_in_every_trial(servetune, checkpoints, mlflow_runs):
    given = f"model.path={checkpoints('llama')}", f"workload.path={save(Path(), 'jsonl', ROWS)}"
    sides = "compare.key=kv.prefix_cache", "compare.values=[false,true]", "compare.repeats=10"
    outcome = servetune("compare", *given, *ONE_BY_ONE, *sides, "workload.warm_up=4", "graphs.batch_sizes=[]")
    assert outcome.code == 0, outcome.stderr
    rates = {"False": [], "True": []}
    for run in mlflow_runs():
        if "mlflow.parentRunId" in run.data.tags:
            rates[run.data.params["kv.prefix_cache"].title()].append(run.data.metrics["prefix_hit_rate"])
    assert len(rates["True"]) >= 10
    assert (set(rates["False"]), set(rates["True"])) == ({0}, {IMPLIED})
