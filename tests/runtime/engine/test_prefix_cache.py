"""The prefix cache changes no token and no accepted count."""

import pytest

from servetune.runtime.scheduling.request import GREEDY, Request, Sampling
from servetune.runtime.tools.faults import ReusesStaleDraftPages
from tiny_heads import PROMPTS, branching_prompts, load_head
from tiny_models import load, make_engine, run_to_the_end, serve


@pytest.fixture
def branching_requests(speculating):
    prompts, settings = branching_prompts(speculating(), 18), [GREEDY, GREEDY, Sampling(0.15, 0.95)]
    return lambda: [Request(prompt, 14, seed=n, sampling=settings[n % 3]) for n, prompt in enumerate(prompts)]


def outputs_and_accepted(requests):
    return [r.output for r in requests], [[one.accepted for one in r.rounds] for r in requests]


@pytest.fixture
def speculating(checkpoints, heads, device):
    def make(**settings):
        target = load(checkpoints("llama"), device)
        return make_engine(target, drafter=load_head(heads / "gqa", checkpoints("llama"), target), **settings)

    return make


@pytest.mark.parametrize("pages", [400, 18], ids=["roomy", "tight"])
@pytest.mark.parametrize("unified", [False, True], ids=["separate", "unified"])
def test_tokens_and_accepted_counts_are_equal_with_the_cache_on_and_off(
    unified, pages, speculating, branching_requests
):
    settings = {"pages": pages, "unified": unified, "graph_sizes": (2, 8), "prefill_chunk": 21}
    expected = outputs_and_accepted(run_to_the_end(speculating(), branching_requests()))
    off, on = speculating(**settings), speculating(prefix_cache=True, prefill_graphs=(24,), **settings)
    on.overlap = unified
    assert outputs_and_accepted(run_to_the_end(off, branching_requests())) == expected
    hits = []
    for _ in range(2):
        requests = run_to_the_end(on, branching_requests())
        assert outputs_and_accepted(requests) == expected
        hits.append(sum(request.cached_tokens for request in requests))
    assert sum(map(sum, expected[1])) > 20
    assert 0 < hits[0] <= hits[1]
    is_evicted = hits[1] < sum((len(request.prompt) - 1) // 4 * 4 for request in requests)
    assert is_evicted == bool(on.counts.preemptions) == bool(off.counts.preemptions) == (pages == 18)
    assert on.load.used_pages == 0


def test_a_key_that_ignores_the_next_token_keeps_the_text_and_lowers_acceptance(speculating):
    """Each prompt follows one that strays from it at its last token, which starts a page."""
    prompts = [each for prompt in PROMPTS for each in ([*prompt[:-1], prompt[-1] ^ 1], prompt)]
    healthy, stale = (
        outputs_and_accepted(serve(speculating(prefix_cache=True, page_size=1, **kind), prompts, 14))
        for kind in ({}, {"engine_type": ReusesStaleDraftPages})
    )
    assert stale[0] == healthy[0]
    assert sum(map(sum, stale[1])) < sum(map(sum, healthy[1]))


def test_a_reply_is_cached_for_the_next_turn(speculating):
    engine = speculating(prefix_cache=True)
    (first,) = run_to_the_end(engine, [Request(PROMPTS[0][:5], 18)])
    second = Request([*first.prompt, *first.output, 1, 2], 8)
    (uncached,) = run_to_the_end(speculating(), [second.fresh()])
    assert outputs_and_accepted(run_to_the_end(engine, [second])) == outputs_and_accepted([uncached])
    assert second.cached_tokens == 20


@pytest.mark.thorough
def test_every_kv_group_is_reused(checkpoints, moe_heads, device):
    """MiniMax's sparse attention keeps an indexer's keys beside the target's and the draft's."""
    folder = checkpoints("minimax_m3_vl_text")
    target = load(folder, device)
    drafter = load_head(moe_heads("minimax_m3_vl_text"), folder, target)
    prompts = branching_prompts(make_engine(target), 10)
    off, on = (
        serve(make_engine(target, drafter=drafter, prefix_cache=caches), prompts, 14)
        for caches in (False, True)
    )
    assert outputs_and_accepted(on) == outputs_and_accepted(off)
    assert sum(request.cached_tokens for request in on) > 30
