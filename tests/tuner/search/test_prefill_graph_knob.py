"""`tune` extends the prefill graphs to the steps that its traffic has."""

import json
import random
from itertools import combinations, pairwise
from pathlib import Path

import pytest
import yaml

from server_fixtures import started
from servetune.tuner.processes.visible_gpus import VisibleGpu
from servetune.tuner.search.serving.prefill_sizes import extended_sizes

CONFIGURED = [32, *range(64, 513, 64)]
QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.trials=14"]


def padded_tokens(sizes, steps):
    return sum(count * min(size for size in sizes if size >= tokens) for tokens, count in steps.items())


@pytest.mark.parametrize("seed", range(5))
def test_no_list_of_that_length_pads_less_and_no_gap_is_wide(seed):
    rng = random.Random(seed)
    steps = {32 * rng.randint(17, 500): rng.randint(1, 50) for _ in range(8)}
    sizes = extended_sizes(CONFIGURED, steps, most_planned=3)
    lists = ([*others, max(steps)] for others in combinations(steps, 2))
    assert padded_tokens(sizes, steps) <= min(padded_tokens(each, steps) for each in lists)
    assert sizes[: len(CONFIGURED)] == CONFIGURED
    assert all(low < high <= 1.5 * low for low, high in pairwise(sizes) if low >= 512)


@pytest.mark.parametrize(
    ("sizes", "steps"),
    [(CONFIGURED, {100: 95, 900: 5}), (CONFIGURED, {20_000: 5}), (CONFIGURED, {}), ([], {900: 5})],
    ids=["rare", "past the limit", "not counted", "no graphs"],
)
def test_where_little_can_be_gained_the_list_stays(sizes, steps):
    assert extended_sizes(sizes, steps, most_planned=8) == sizes


@pytest.mark.parametrize(
    ("tokens", "overrides", "saved"),
    [
        (1030, [], [*CONFIGURED, 768, 1056]),
        (300, [], "auto"),
        (1030, ["engine.prefill_graphs=[64]"], [64]),
        (1030, ["+search.space.engine.prefill_graphs=[[2048]]"], [2048]),
    ],
)
def test_the_best_config_holds_the_list_that_won(tokens, overrides, saved, modelled):
    modelled.set(device="Modelled GPU", long_prompts=tokens)
    modelled("tune", *QUICK, *overrides, "out=run")
    assert yaml.safe_load(Path("run/best.yaml").read_text())["engine"]["prefill_graphs"] == saved


def test_a_small_budget_goes_to_the_prefill_chunk_before_the_graphs(modelled, result):
    modelled.set(device="Modelled GPU", long_prompts=1030)
    modelled("tune", *QUICK, "search.prefill_chunks=[512]", "out=run")
    trials = result("run")["trials"]
    chunk = next(n for n, trial in enumerate(trials) if trial["prefill_chunk"] == 512)
    assert next(n for n, trial in enumerate(trials) if trial.get("prefill_graphs")) == chunk + 1


def test_a_context_roles_steps_follow_from_its_chunk(modelled, result):
    modelled.set(device="Modelled GPU", shared_prefix=700)
    modelled("tune", *QUICK, "search.trials=2", "arm=disaggregated", "context.prefill_chunk=600", "out=run")
    assert result("run")["space"]["prefill_graphs"] == [None, [*CONFIGURED, 608]]


@pytest.mark.thorough
@pytest.mark.parametrize(("tokens", "longer"), [(1030, [[*CONFIGURED, 768, 1056]]), (300, [])])
def test_a_servers_steps_follow_from_its_prompts(tokens, longer, ask, result, monkeypatch):
    gpus = [VisibleGpu("0", "GPU")]
    monkeypatch.setattr("servetune.tuner.backends.servers.backend.visible_gpus", lambda: gpus)
    Path("p.jsonl").write_text(f"{json.dumps({'prompt_token_ids': [7] * tokens})}\n" * 4)
    small = ["workload.max_tokens=2", "search.trials=1", "kv.prefix_cache=false"]
    ask("tune", *started(), "backend.base=export", *small)
    assert result("run")["space"]["prefill_graphs"] == [None, *longer]
