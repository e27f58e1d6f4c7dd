"""Speculation changes no token, and accepts what a plain EAGLE3 computation accepts."""

from collections import Counter
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from servetune.runtime.kv.cache import KVCache, KVLayout
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.scheduling.request import EAGER, Sampling
from servetune.runtime.tools.faults import MisreadsInSmallGraphs
from servetune.runtime.tools.step_costs import step_costs
from tiny_heads import PROMPTS, TOKENS, load_head, plain_accepted, read_head
from tiny_models import generate, load, make_engine, serve, transformers_greedy

GRAPHS = {
    "size 1": {"graph_sizes": (1,), "max_batch": 1},
    "size 2": {"graph_sizes": (2,), "max_batch": 2, "padding": False},
    "padded 4": {"graph_sizes": (4,), "max_batch": 3},
    "chunked": {"graph_sizes": (8,), "prefill_chunk": 5, "page_size": 16},
    "odd pages": {"page_size": 3},
    "prefill graphs": {
        "graph_sizes": (4,),
        "max_batch": 3,
        "prefill_chunk": 9,
        "prefill_graphs": (4, 12, 100),
    },
}


@cache
def plainly(target_folder, head_folder, length):
    reference = AutoModelForCausalLM.from_pretrained(target_folder)
    continuations = transformers_greedy(reference, PROMPTS, TOKENS + length)
    accepted = [
        plain_accepted(*read_head(head_folder), reference, prompt, tokens, TOKENS, length)
        for prompt, tokens in zip(PROMPTS, continuations, strict=True)
    ]
    return [tokens[:TOKENS] for tokens in continuations], accepted


@pytest.fixture
def speculating(checkpoints, heads, device):
    def make(head="gqa", dtype=torch.float32, **settings):
        target = load(checkpoints("llama"), device, dtype)
        return make_engine(target, drafter=load_head(heads / head, checkpoints("llama"), target), **settings)

    return make


def outputs_and_accepted(requests):
    return [r.output for r in requests], [[one.accepted for one in r.rounds] for r in requests]


@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("unified", [False, True], ids=["separate", "unified"])
@pytest.mark.parametrize("head", ["gqa", "mha"])
@pytest.mark.thorough("mha-", "size 1")
def test_tokens_and_counts_are_the_plain_ones(head, unified, graphs, speculating, checkpoints, heads):
    engine = speculating(head, unified=unified, **GRAPHS[graphs])
    engine.overlap = unified
    expected = plainly(checkpoints("llama"), heads / head, 3)
    assert outputs_and_accepted(serve(engine, PROMPTS, TOKENS)) == expected
    assert {count for counts in expected[1] for count in counts} == {0, 1, 2, 3}
    assert set(engine.counts.replays_by_size) == set(GRAPHS[graphs].get("graph_sizes", ()))
    assert engine.counts.prefill_replays == engine.counts.prefill * (graphs == "prefill graphs")


def test_a_round_is_charged_to_the_graph_that_drafted_it(speculating):
    engine = speculating(engine_type=MisreadsInSmallGraphs, graph_sizes=(2, 4), max_batch=3)
    healthy = serve(speculating(max_batch=3), PROMPTS, TOKENS)
    compared = Counter()
    for ours, theirs in zip(serve(engine, PROMPTS, TOKENS), healthy, strict=True):
        expected = {one.position: one.accepted for one in theirs.rounds}
        assert ours.rounds[0].graph_size == EAGER
        compared.update(
            (r.graph_size, r.accepted == expected[r.position]) for r in ours.rounds if r.position in expected
        )
    assert set(compared) - {(2, True)} == {(EAGER, True), (4, True), (2, False)}


@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.thorough("9")
def test_any_draft_length(length, speculating, checkpoints, heads):
    requests = serve(speculating(draft_length=length, graph_sizes=(4, 8)), PROMPTS, TOKENS)
    assert outputs_and_accepted(requests) == plainly(checkpoints("llama"), heads / "gqa", length)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("unified", [False, True])
def test_preemption_and_stop_tokens_change_no_token(unified, overlap, speculating, checkpoints, device):
    stop = frozenset(range(0, 256, 25))
    engine = speculating(pages=26, unified=unified, graph_sizes=(2, 4), prefill_chunk=16)
    engine.overlap = overlap
    plain = generate(make_engine(load(checkpoints("llama"), device)), PROMPTS, TOKENS, stop)
    assert generate(engine, PROMPTS, TOKENS, stop) == plain
    assert engine.counts.preemptions
    assert len({len(tokens) for tokens in plain}) > 2


def test_sampled_tokens_are_those_of_plain_sampling_with_the_same_seed(speculating, checkpoints, device):
    sampling, target = Sampling(0.15, 0.95), load(checkpoints("llama"), device)
    requests = serve(speculating(graph_sizes=(8,)), PROMPTS, TOKENS, sampling=sampling)
    plain = generate(make_engine(target, graph_sizes=(8,)), PROMPTS, TOKENS, sampling=sampling)
    assert [request.output for request in requests] == plain
    assert sum(one.accepted for request in requests for one in request.rounds) > 10


@pytest.mark.parametrize("unified", [False, True])
def test_an_fp8_cache_changes_the_model_a_little_and_speculation_not_at_all(
    unified, speculating, checkpoints, device
):
    target, fp8 = load(checkpoints("llama"), device), torch.float8_e4m3fn
    exact, rounded = (generate(make_engine(target, kv_dtype=dtype), PROMPTS, 12) for dtype in (None, fp8))
    assert exact != rounded
    assert sum(a[0] == b[0] for a, b in zip(exact, rounded, strict=True)) >= 7
    speculative = generate(speculating(kv_dtype=fp8, unified=unified, graph_sizes=(8,)), PROMPTS, 12)
    # A value on the edge between two FP8 codes can round either way in another batch.
    assert sum(a == b for a, b in zip(speculative, rounded, strict=True)) >= 8


def test_step_costs_with_a_draft(speculating):
    assert list(step_costs(speculating(dtype=torch.bfloat16, graph_sizes=(1, 4)), PROMPTS)) == [1, 4]


@pytest.mark.parametrize("draft_heads", [1, 3, 7, 24])
@pytest.mark.parametrize("page_size", [1, 6, 16])
def test_unified_pages_hold_every_token_of_both_groups_and_hand_them_over(draft_heads, page_size, device):
    geometries = {"target": KVGeometry(2, 3, 8), "draft": KVGeometry(1, draft_heads, 8)}
    unified = KVCache(KVLayout(geometries, page_size, torch.bfloat16, unified=True), 5, device)
    separate = KVCache(KVLayout(geometries, 4, torch.bfloat16), 20, device)
    length = 5 * page_size  # every page is in use, the last one too
    payload = torch.randint(256, (unified.layout.payload_bytes(length),), dtype=torch.uint8, device=device)
    for kv in (unified, separate):
        tables = torch.zeros(len(kv.pools), 1, 80, dtype=torch.int32, device=device)
        for table, pool in zip(tables, kv.pools, strict=True):
            table[0, : pool.pages] = torch.randperm(pool.pages) + 1
        kv.scatter(tables, length, payload)
        gathered = torch.empty_like(payload)
        kv.gather(tables, length, gathered)
        assert torch.equal(gathered, payload)
