"""A draft length that follows the batch changes no token, and no count from the positions that draft."""

import random
from itertools import pairwise

import pytest
import torch

from servetune.runtime.drafts.ngram import NGram
from servetune.runtime.kv.geometry import DRAFT
from servetune.runtime.scheduling.draft_schedule import decode_shapes, length_at, merged
from servetune.runtime.scheduling.request import Request
from servetune.runtime.tools.faults import LosesPausedDraftKV
from tiny_heads import PROMPTS, TOKENS, leading_hits, load_head, plain_lookup, plain_rounds, read_head
from tiny_models import REPETITIVE, load, make_engine, reference_model, serve, transformers_greedy

SCHEDULE = ((1, 4), (3, 2), (8, 0))
SETTINGS = {
    "eager": {},
    "graphs": {"graph_sizes": (1, 2, 4, 8), "prefill_graphs": (16, 64)},
    "one graph size": {"graph_sizes": (8,), "prefill_chunk": 40, "unified": True},
    "preempting": {"graph_sizes": (1, 3), "padding": False, "pages": 26},
    "prefix cache": {"graph_sizes": (2, 8), "prefix_cache": True},
}


@pytest.fixture
def scheduled(checkpoints, heads, device):
    def make(draft="gqa", schedule=SCHEDULE, **settings):
        target = load(checkpoints(REPETITIVE if draft == "ngram" else "llama"), device)
        drafter = NGram(1, 3) if draft == "ngram" else load_head(heads / draft, checkpoints("llama"), target)
        most = max(length for _, length in schedule)
        return make_engine(target, drafter=drafter, draft_length=most, draft_schedule=schedule, **settings)

    return make


def through_a_burst(engine):
    """Two long requests start alone. Short ones then crowd in and leave."""
    long = [Request(PROMPTS[0], TOKENS), Request(PROMPTS[1], TOKENS - 8)]
    short = [Request(prompt, 9) for prompt in (*PROMPTS[2:6], PROMPTS[0])]
    for request in long:
        engine.submit(request)
    while not all(len(request.output) > 3 for request in long):
        engine.step()
    for request in short:
        engine.submit(request)
    while not engine.idle:
        engine.step()
    return long + short


def continuations(checkpoints, requests, name="llama"):
    return transformers_greedy(reference_model(checkpoints(name)), [r.prompt for r in requests], TOKENS + 4)


def accepted_by_the_plain_head(checkpoints, heads, requests):
    head, model = read_head(heads / "gqa"), reference_model(checkpoints("llama"))
    return [
        list(plain_rounds(*head, model, request.prompt, tokens, request.rounds))
        for request, tokens in zip(requests, continuations(checkpoints, requests), strict=True)
    ]


def accepted(requests):
    return [[one.accepted for one in request.rounds] for request in requests]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.thorough("eager", "one graph", "False")
def test_a_head_that_pauses_accepts_what_a_cache_free_one_does(
    settings, overlap, scheduled, checkpoints, heads
):
    engine = scheduled(**SETTINGS[settings])
    engine.overlap = overlap
    requests = through_a_burst(engine)
    for request, tokens in zip(requests, continuations(checkpoints, requests), strict=True):
        assert request.output == tokens[: request.max_tokens]
    assert accepted(requests) == accepted_by_the_plain_head(checkpoints, heads, requests)
    if settings == "preempting":
        assert engine.counts.preemptions
        return
    rounds = requests[0].rounds
    resumed = [b for a, b in pairwise(rounds) if b.position > a.position + 1 + a.accepted]
    assert resumed
    assert any(one.accepted for one in rounds if one.position >= resumed[0].position)
    assert {one.drafted for request in requests for one in request.rounds} >= {2}
    assert any(request.cached_tokens for request in requests) == (settings == "prefix cache")


def draft_kv_of_the_first(engine, tokens=12):
    """After as many output tokens. Its batch is too large to draft under SCHEDULE."""
    first, *others = (Request(prompt, TOKENS) for prompt in PROMPTS[:4])
    for request in (first, *others):
        engine.submit(request)
    while len(first.output) < tokens:
        engine.step()
    length, layout = len(first.prompt) + tokens - 1, engine.kv.layout
    payload = torch.empty(layout.payload_bytes(length), dtype=torch.uint8, device=engine.device)
    engine.kv.gather(engine.table.page_tables[:, engine.scheduler.slot_of(first), None], length, payload)
    return layout.parts(payload, length)[DRAFT].view(torch.float32)


@pytest.mark.parametrize("unified", [False, True])
def test_a_paused_head_writes_the_kv_of_one_that_drafts(unified, scheduled):
    settings = {"graph_sizes": (4,), "unified": unified}
    # All are built first, so that none finds another's KV in its fresh memory.
    engines = [
        scheduled(schedule=((8, 4),), **settings),
        scheduled(**settings),
        scheduled(engine_type=LosesPausedDraftKV, **settings),
    ]
    drafting, paused, faulty = map(draft_kv_of_the_first, engines)
    assert torch.allclose(paused, drafting, atol=1e-3)
    assert not torch.allclose(faulty, drafting, atol=0.1)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("schedule", [((8, 4),), SCHEDULE], ids=["fixed", "scheduled"])
@pytest.mark.thorough("eager", "one graph")
def test_ngram_drafts_are_those_of_a_plain_lookup(schedule, settings, scheduled, checkpoints):
    engine = scheduled("ngram", schedule, **SETTINGS[settings])
    engine.overlap = settings != "eager"
    requests = through_a_burst(engine)
    for request, tokens in zip(requests, continuations(checkpoints, requests, REPETITIVE), strict=True):
        assert request.output == tokens[: request.max_tokens]
        rounds, position = {one.position: one for one in request.rounds}, 1
        while position < request.max_tokens:
            one = rounds.pop(position, None)
            drafts = plain_lookup(request.prompt + tokens[:position], one.drafted if one else 4, 1, 3)
            if one or len(schedule) == 1:
                assert bool(drafts) == bool(one)
            right = leading_hits(drafts, tokens[position:])
            assert not one or one.accepted == right
            position += 1 + (one.accepted if one else 0)
        assert not rounds
    assert any(map(any, accepted(requests)))


@pytest.mark.parametrize(("clients", "drafts"), [(1, {4}), (3, {2}), (4, set())])
def test_a_steady_batch_gets_its_own_length_in_a_graph(clients, drafts, scheduled):
    engine = scheduled(graph_sizes=(8,))
    requests = serve(engine, [PROMPTS[0]] * clients, 12)
    assert {one.drafted for request in requests for one in request.rounds} == drafts
    assert engine.counts.replays_by_size[8] == engine.counts.decode_by_batch.total()


@pytest.mark.parametrize("draft", ["gqa", "ngram"])
def test_a_prefill_graph_drafts_as_many_as_an_eager_step_of_its_batch(draft, scheduled):
    engine, lengths = scheduled(draft, prefill_graphs=(64,), prefill_chunk=12), set()
    replay = engine.prefill_graphs.replay

    def recorded(slots, query_lengths, shape):
        result = replay(slots, query_lengths, shape)
        lengths.add((length_at(SCHEDULE, len(slots)), result.hidden.shape[1] - 1))
        return result

    engine.prefill_graphs.replay = recorded
    graphed, eager = through_a_burst(engine), through_a_burst(scheduled(draft, prefill_chunk=12))
    assert lengths == {(4, 4), (2, 2), (0, 0)}
    assert engine.counts.prefill_replays == engine.counts.prefill
    assert [(r.output, r.rounds) for r in graphed] == [(r.output, r.rounds) for r in eager]


def test_every_batch_finds_its_graph_and_no_graph_is_spare():
    rng = random.Random(0)
    for _ in range(300):
        schedule = tuple(
            (end, rng.randrange(4)) for end in sorted(rng.sample(range(1, 20), rng.randint(1, 5)))
        )
        sizes, padding, most = sorted(rng.sample(range(1, 17), 4)), rng.random() < 0.7, rng.randint(16, 20)
        served = ((next((s for s in sizes if s >= batch), None), batch) for batch in range(1, most + 1))
        used = {(s, length_at(schedule, batch)) for s, batch in served if s and (padding or s == batch)}
        assert set(decode_shapes(schedule, sizes, padding, most)) == used
        assert all(length_at(merged(schedule), batch) == length_at(schedule, batch) for batch in range(1, 25))


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["gqa", "ngram"])
def test_graphs_give_the_uncaptured_programs_rounds(draft, scheduled, monkeypatch, device):
    replayed = through_a_burst(scheduled(draft, **SETTINGS["graphs"]))
    engine = scheduled(draft, **SETTINGS["graphs"])
    monkeypatch.setattr("servetune.runtime.engine.graphs.Replays.run", lambda *_: None)
    assert [(r.output, r.rounds) for r in through_a_burst(engine)] == [(r.output, r.rounds) for r in replayed]
