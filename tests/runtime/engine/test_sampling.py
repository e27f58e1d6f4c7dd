"""Each request samples in its own way, under the same graphs, with a draft or without."""

from collections import Counter
from dataclasses import asdict, replace
from functools import cache

import pytest
import torch
from scipy import stats
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from servetune.runtime.drafts.ngram import NGram
from servetune.runtime.scheduling.request import GREEDY, Request, Sampling
from tiny_heads import PROMPTS, load_head
from tiny_models import (
    REPETITIVE,
    generate,
    load,
    make_engine,
    random_prompts,
    run_to_the_end,
    serve,
    transformers_greedy,
)

WARM = Sampling(0.4)
SETTINGS = {
    "temperature": WARM,
    "top_p": replace(WARM, top_p=0.6),
    "top_k": replace(WARM, top_k=3),
    "min_p": replace(WARM, min_p=0.2),
    "repetition": replace(WARM, top_k=6, repetition_penalty=0.3),
    "presence": replace(WARM, top_k=6, presence_penalty=-2.0),
    "frequency": replace(WARM, top_k=6, frequency_penalty=-2.0),
}
WITH_AND_WITHOUT_A_DRAFT = pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafting"])


@pytest.fixture
def engine_of(checkpoints, heads, device):
    def make(drafts, **settings):
        target = load(checkpoints("llama"), device)
        drafter = load_head(heads / "gqa", checkpoints("llama"), target) if drafts else None
        return make_engine(target, drafter=drafter, **settings)

    return make


@cache
def reference_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def probabilities(reference, sequences, prompt_length, sampling):
    """Of the next token, from transformers' processors and the formula in OpenAI's manual."""
    tokens = torch.tensor(sequences)
    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
        tokens, reference(tokens).logits[:, -1]
    )
    counts = torch.zeros_like(scores).scatter_add(1, tokens[:, prompt_length:], torch.ones_like(scores))
    scores -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    scores = MinPLogitsWarper(sampling.min_p)(None, scores / sampling.temperature)
    scores = TopKLogitsWarper(sampling.top_k or scores.shape[1])(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)


def p_value(reference, requests, sampling):
    """A chi-square test of three tokens together."""
    prompt, draws, likely = requests[0].prompt, len(requests), {(): 1.0}
    for _ in range(3):
        rows = probabilities(reference, [[*prompt, *start] for start in likely], len(prompt), sampling)
        paired = zip(likely.items(), rows.tolist(), strict=True)
        likely = {(*s, t): p * q for (s, p), row in paired for t, q in enumerate(row) if p * q * draws >= 5}
    assert len(likely) >= 4
    seen = Counter(tuple(request.output) for request in requests)
    observed, expected = [seen[tokens] for tokens in likely], [p * draws for p in likely.values()]
    rest = max(draws - sum(expected), 0.01)
    return stats.chisquare([*observed, draws - sum(observed)], [*expected, rest], sum_check=False).pvalue


@pytest.mark.thorough
@WITH_AND_WITHOUT_A_DRAFT
def test_each_setting_keeps_its_distribution_in_a_batch_with_all_the_others(drafts, engine_of, checkpoints):
    reference, prompt, settings = (
        reference_of(checkpoints("llama")),
        min(PROMPTS, key=len),
        [*SETTINGS.values()],
    )
    requests = [Request(prompt, 3, seed=n, sampling=settings[n % len(settings)]) for n in range(7000)]
    run_to_the_end(
        engine_of(drafts, pages=2000, max_batch=128, prefill_chunk=2048, graph_sizes=(128,)), requests
    )
    for name, sampling in SETTINGS.items():
        own = [request for request in requests if request.sampling == sampling]
        assert p_value(reference, own, sampling) > 0.001, name
        # The test would notice if this setting were ignored.
        key = next(key for key in asdict(sampling) if key.startswith(name))
        ignored = replace(sampling, **{key: getattr(Sampling(0.3), key)})
        assert p_value(reference, own, ignored) < 1e-6, name
    assert not drafts or 0.05 < sum(r.rounds[0].accepted > 0 for r in requests) / len(requests) < 0.95


@pytest.mark.parametrize("schedule", [(), ((40, 2), (90, 1), (128, 0))], ids=["fixed", "scheduled"])
@pytest.mark.thorough("scheduled")
def test_ngram_drafts_keep_the_distribution(schedule, checkpoints, device):
    folder, prompt = checkpoints(REPETITIVE), [0, 1, 2, 3, 4, 5, 5, 3, 1, 4, 2, 0]
    sampling = replace(WARM, top_k=3, temperature=0.9)
    engine = make_engine(
        load(folder, device),
        **{"pages": 2000, "max_batch": 128, "prefill_chunk": 2048, "graph_sizes": (128,)},
        **{"drafter": NGram(1, 3), "draft_length": 2, "draft_schedule": schedule},
    )
    requests = [Request(prompt, 3, seed=n, sampling=sampling) for n in range(1600)]
    for first in range(0, len(requests), 200):
        for start, end in ((0, 30), (30, 100), (100, 200)):
            run_to_the_end(engine, requests[first + start : first + end])
    assert p_value(reference_of(folder), requests, sampling) > 0.001
    assert p_value(reference_of(folder), requests, replace(sampling, temperature=0.6)) < 1e-6
    rounds = [one for request in requests for one in request.rounds]
    assert 0.05 < sum(one.accepted > 0 for one in rounds) / len(rounds) < 0.95
    assert {one.drafted for one in rounds} == ({1, 2} if schedule else {2})


@WITH_AND_WITHOUT_A_DRAFT
def test_a_request_gets_the_same_tokens_alone_and_in_a_crowd(drafts, engine_of, checkpoints):
    settings = [GREEDY, Sampling(repetition_penalty=1.5), *SETTINGS.values()]
    requests = [Request(PROMPTS[n % 4], 16, seed=n, sampling=s) for n, s in enumerate(settings * 2)]
    alone = run_to_the_end(engine_of(False, max_batch=1), [request.fresh() for request in requests])
    crowded = engine_of(drafts, pages=30, prefill_chunk=9, graph_sizes=(4, 8))
    assert [r.output for r in run_to_the_end(crowded, requests)] == [r.output for r in alone]
    assert crowded.counts.preemptions
    assert crowded.counts.replays_by_size
    reference, (greedy, penalized, *_) = reference_of(checkpoints("llama")), requests
    assert [greedy.output] == transformers_greedy(reference, [greedy.prompt], 16)
    options = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None, "repetition_penalty": 1.5}
    assert (
        penalized.output == reference.generate(torch.tensor([penalized.prompt]), **options)[0, -16:].tolist()
    )


def test_another_seed_gives_other_tokens(engine_of):
    outputs = generate(engine_of(False), random_prompts(1) * 6, 20, sampling=Sampling(0.8, 0.9))
    assert len({tuple(tokens) for tokens in outputs}) == 6


def test_an_engine_without_the_sampler_refuses_to_sample(engine_of):
    engine = engine_of(False, samples=False)
    assert generate(engine, PROMPTS[:2], 8) == generate(engine_of(False), PROMPTS[:2], 8)
    for sampling in (WARM, Sampling(presence_penalty=1)):
        with pytest.raises(ValueError, match="argmax"):
            engine.submit(Request([1], 1, sampling=sampling))


@WITH_AND_WITHOUT_A_DRAFT
@pytest.mark.parametrize("overlap", [False, True])
def test_logprobs_are_those_of_transformers(drafts, overlap, engine_of, checkpoints):
    settings = {"pages": 30, "prefill_chunk": 9, "graph_sizes": (4, 8), "prefill_graphs": (32,)}
    engine, reference = engine_of(drafts, prefix_cache=True, **settings), reference_of(checkpoints("llama"))
    engine.overlap = overlap
    serve(engine, PROMPTS[:2], 1)
    requests = [
        Request(
            prompt, 12, frozenset(range(0, 256, 25)), n, WARM, (None, 0, 3)[n % 3], scores_prompt=n % 2 == 0
        )
        for n, prompt in enumerate([*PROMPTS[:8], [7], [7]])
    ]
    for request in run_to_the_end(engine, requests):
        tokens, first = request.prompt + request.output, len(request.prompt) - 1
        rows = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        assert len(request.prompt_logprobs) == first * request.scores_prompt
        assert len(request.logprobs) == len(request.output) * (request.top_logprobs is not None)
        for position, found in (*enumerate(request.prompt_logprobs), *enumerate(request.logprobs, first)):
            top = rows[position].topk(request.top_logprobs or 0)
            assert found.actual == pytest.approx(rows[position, tokens[position + 1]].item(), abs=1e-4)
            assert dict(found.top) == pytest.approx(
                dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=1e-4
            )
    assert engine.counts.preemptions
