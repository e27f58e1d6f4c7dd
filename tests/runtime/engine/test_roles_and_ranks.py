"""Both arms and both layouts serve a request's every field as one engine does. They run as threads here."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import Pipe

import pytest
import torch

from servetune.runtime.disaggregated.channel import GlooChannel
from servetune.runtime.disaggregated.roles import GenerationRole, serve_context
from servetune.runtime.drafts.ngram import NGram
from servetune.runtime.engine.distributed import DistributedEngine, follow
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.scheduling.request import GREEDY, Request, Sampling
from tiny_heads import branching_prompts, leading_hits, load_head, plain_lookup, plain_rounds, read_head
from tiny_models import REPETITIVE, make_engine, reference_model, run_to_the_end, transformers_greedy

pytestmark = pytest.mark.thorough

CPU = torch.device("cpu")
LAYOUTS = {"one": Layout(), "tp": Layout(2, 1), "dp": Layout(2, 2, attention_dp=True)}


def mixed_requests(prompts):
    rng = random.Random(0)
    settings = [GREEDY, Sampling(0.15, 0.95), Sampling(0.2, top_k=4, frequency_penalty=0.5)]
    return [
        Request(
            prompt,
            rng.choice([1, 14, 14, 14]),
            seed=n,
            sampling=settings[n % 3],
            top_logprobs=2 if n % 2 else None,
            scores_prompt=n % 5 == 1,
        )
        for n, prompt in enumerate(prompts)
    ]


@pytest.fixture
def serving(checkpoints, heads, tmp_path_factory):
    @contextmanager
    def role(layout, draft, **settings):
        folder = checkpoints(REPETITIVE if draft == "ngram" else "llama")
        source = ModelSource(str(folder))
        store, (ours, theirs) = str(tmp_path_factory.mktemp("ranks") / "store"), Pipe()

        def engine(rank):
            ranks = Ranks.connect(layout, rank, store, CPU) if layout.tp > 1 else Ranks()
            model = source.load(source.placement(torch.float32, CPU, "none", ranks))
            drafter = NGram(1, 3) if draft == "ngram" else load_head(heads / draft, folder, model)
            made = make_engine(model, drafter=drafter, **settings)
            made.overlap = True
            return made

        if layout.tp == 1:
            yield engine(0)
            return
        with ThreadPoolExecutor(1) as other, ours:
            followed = other.submit(lambda: follow(engine(1), theirs))
            yield DistributedEngine(engine(0), [ours])
            ours.send(None)
            followed.result()

    @contextmanager
    def open_arm(arm, layout, draft="gqa", schedule=(), **settings):
        tight = {"pages": 16, "graph_sizes": (2, 4), "max_batch": 4, "prefill_chunk": 16}
        tight["draft_schedule"] = schedule
        if arm == "aggregated":
            with role(layout, draft, **tight | settings) as engine:
                yield engine
            return
        store, (ours, theirs) = str(tmp_path_factory.mktemp("roles") / "store"), Pipe()
        with (
            role(Layout(), draft, pages=24, page_size=2, prefill_chunk=16, **settings) as context,
            role(layout, draft, **tight) as generation,
            ThreadPoolExecutor(1) as other,
            ours,
        ):
            size = context.payload_layout.payload_bytes(40)

            def channel(rank):
                return GlooChannel(torch.empty(3, size, dtype=torch.uint8), store, rank)

            prefilled = other.submit(lambda: serve_context(context, theirs, channel(0)))
            yield GenerationRole(generation, ours, channel(1))
            ours.send(None)
            prefilled.result()

    return open_arm


def assert_served_alike(request, expected):
    assert request.output == expected.output
    assert [one.accepted for one in request.rounds] == [one.accepted for one in expected.rounds]
    found, wanted = ([*r.prompt_logprobs, *r.logprobs] for r in (request, expected))
    assert [one.actual for one in found] == pytest.approx([one.actual for one in wanted], abs=1e-4)
    assert [dict(one.top).keys() for one in found] == [dict(one.top).keys() for one in wanted]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
def test_sampling_logprobs_the_cache_and_cancelling_work_everywhere(arm, layout, serving):
    with serving("aggregated", Layout(), pages=200) as plain:
        prompts = branching_prompts(plain, 12)
        expected = run_to_the_end(plain, mixed_requests(prompts))
    assert sum(one.accepted for request in expected for one in request.rounds) > 20
    with serving(arm, LAYOUTS[layout], prefix_cache=True, unified=layout == "tp") as engine:
        served = run_to_the_end(engine, mixed_requests(prompts))
        assert sum(request.cached_tokens for request in served) > 50
        assert engine.load.preemptions
        for request, reference in zip(served, expected, strict=True):
            assert_served_alike(request, reference)

        for seed in range(2):
            rng, requests = random.Random(seed), mixed_requests(prompts)
            for request in requests:
                engine.submit(request)
            while not engine.idle:
                if rng.random() < 0.3:
                    engine.cancel(rng.choice(requests))
                assert not any(request.cancelled for request in engine.step())
            assert any(len(request.output) < request.max_tokens for request in requests)
            for request, reference in zip(requests, expected, strict=True):
                if not request.cancelled:
                    assert_served_alike(request, reference)
            assert (engine.load.used_pages, engine.load.running, engine.load.waiting) == (0, 0, 0)
        assert arm == "aggregated" or len(engine._free_buffers) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
@pytest.mark.parametrize("draft", ["gqa", "ngram"])
@pytest.mark.thorough("-aggregated", "tp", "dp")
def test_a_schedule_and_ngrams_give_transformers_tokens_everywhere(
    draft, arm, layout, serving, checkpoints, heads
):
    with serving("aggregated", Layout(), pages=200) as plain:
        prompts = branching_prompts(plain, 12)
    with serving(arm, LAYOUTS[layout], draft, ((1, 3), (2, 0), (4, 1)), prefix_cache=True) as engine:
        served = run_to_the_end(engine, [Request(prompt, 6 + n) for n, prompt in enumerate(prompts)])
    model = reference_model(checkpoints(REPETITIVE if draft == "ngram" else "llama"))
    for request, tokens in zip(served, transformers_greedy(model, prompts, 22), strict=True):
        assert request.output == tokens[: request.max_tokens]
        if draft == "gqa":
            expected = plain_rounds(*read_head(heads / draft), model, request.prompt, tokens, request.rounds)
            assert [one.accepted for one in request.rounds] == list(expected)
        for one in request.rounds if draft == "ngram" else ():
            drafts = plain_lookup(request.prompt + tokens[: one.position], one.drafted, 1, 3)
            assert len(drafts) == one.drafted
            assert one.accepted == leading_hits(drafts, tokens[one.position :])
    rounds = [one for request in served for one in request.rounds]
    assert 0 < sum(one.accepted for one in rounds) < sum(len(r.output) - 1 - len(r.rounds) for r in served)
    assert any(request.cached_tokens for request in served)
