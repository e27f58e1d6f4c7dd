"""The sampler's kernels and their references, against transformers' logits processors."""

import random
from functools import partial

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from servetune.kernels.fused.penalties import History, penalize_reference, penalize_triton
from servetune.kernels.fused.sampling import choose_tokens, choose_tokens_reference, choose_tokens_triton

# The temperature, top_p, top_k and min_p.
SETTINGS = [
    *((1.0, 1.0, 0, 0.0), (0.6, 0.9, 0, 0.0), (2.0, 0.5, 0, 0.0), (1.0, 1e-6, 0, 0.0), (1.5, 1.0, 5, 0.0)),
    *((1.0, 1.0, 10**6, 0.0), (1.3, 1.0, 0, 0.1), (1.0, 1.0, 0, 1.0), (1.7, 0.8, 12, 0.02)),
]
BOTH = pytest.mark.parametrize("choose", [choose_tokens_reference, choose_tokens_triton])


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_follow_the_distribution_that_transformers_samples(settings, device):
    (temperature, top_p, top_k, min_p), draws = settings, 20_000
    warped = logits = 2 * torch.randn(1, 50, generator=torch.manual_seed(0)).to(device)
    warpers = TemperatureLogitsWarper(temperature), MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 50)
    for warper in (*warpers, TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected, evenly_spread = warped.softmax(-1)[0], torch.arange(draws, device=device) / draws
    rows = torch.tensor([settings], device=device).repeat(draws, 1)
    frequencies = choose_tokens(logits.repeat(draws, 1), rows, evenly_spread).bincount(minlength=50) / draws
    torch.testing.assert_close(frequencies, expected, rtol=0, atol=2 / draws)
    assert not frequencies[expected == 0].any()


@pytest.mark.parametrize("step", [0, 0.5], ids=["distinct", "tied"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on weights that are masked out
def test_the_kernel_chooses_the_references_token_in_a_batch_of_every_setting(step, device):
    rows = torch.tensor([(0.0, 0.5, 3, 0.0), *SETTINGS] * 3)
    scores = 2 * torch.randn(len(rows), 150, generator=torch.manual_seed(1))
    scores = (scores / step).round() * step if step else scores
    scores[:, ::7] = -torch.inf
    arguments = scores, rows, torch.rand(len(rows))
    chosen = choose_tokens_triton(*(each.to(device) for each in arguments), block=64)
    assert chosen.tolist() == choose_tokens_reference(*arguments).tolist()


@pytest.mark.gpu
def test_a_real_vocabulary_differs_from_the_reference_only_by_rounding():
    rows = torch.tensor([(0.0, 1.0, 0, 0.0), *SETTINGS] * 20)
    scores = (5 * torch.randn(len(rows), 151936, generator=torch.manual_seed(2))).bfloat16().float()
    arguments = scores, rows, torch.rand(len(rows))
    chosen = choose_tokens_triton(*(each.cuda() for each in arguments)).cpu()
    assert (chosen == choose_tokens_reference(*arguments)).float().mean() > 0.95


@BOTH
def test_extreme_draws_and_temperatures_stay_inside_the_nucleus(choose, device):
    on_device = partial(torch.tensor, device=device)
    scores, uniforms = on_device([[-torch.inf, 3.0, 3.1, -40.0]] * 2), on_device([0.0, 1 - 2.0**-24])
    assert choose(scores, on_device([[1.0, 0.9, 0, 0]] * 2), uniforms).tolist() == [2, 1]
    for temperature in (1e-30, 1e-44, 0.0):
        assert choose(scores, on_device([[temperature, 1.0, 0, 0]] * 2), uniforms).tolist() == [2, 2]


@BOTH
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_not_finite_still_give_a_token_of_the_vocabulary(choose, device):
    """Any other would be read past the end of the embedding, and end every request."""
    odd = [torch.nan, torch.inf, -torch.inf]
    scores = torch.tensor([row for x in odd for row in ([x] * 5, [1.0, x, 2.0, x, 0.0])], device=device)
    for settings in ([0.0, 1, 0, 0], [1.0, 1, 0, 0], [1.0, 0.9, 2, 0.1], [torch.inf, 0.5, 0, 0.1]):
        tokens = choose(scores, scores.new_tensor([settings] * 6), scores.new_full((6,), 0.5))
        assert set(tokens.tolist()) <= set(range(5))


@pytest.mark.parametrize("penalize", [penalize_reference, penalize_triton])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_penalties_are_those_of_transformers_and_of_openais_formula(penalize, dtype, device):
    rng = random.Random(0)
    tokens = torch.randint(40, (3, 2500), generator=torch.manual_seed(3), dtype=torch.int32)
    rows = [(1.0, 0.0, 0.0), (1.3, 0.0, 0.0), (1.0, 0.7, 0.0), (1.0, 0.0, -0.25), (0.8, -0.5, 0.125)] * 2
    slots, prompts = [rng.randrange(3) for _ in rows], [9] * 5 + [1100] * 5
    lengths = [*(9 + rng.randint(5, 20) for _ in range(5)), 1100, 1100, 1103, 2400, 2400]
    logits = torch.randn(len(rows), 50).to(dtype)
    expected = []
    for row, (repetition, presence, frequency) in enumerate(rows):
        had = tokens[slots[row], None, : lengths[row]].long()
        repeated = RepetitionPenaltyLogitsProcessor(repetition)(had, logits[row, None].float())[0]
        counts = torch.tensor([had[0, prompts[row] :].tolist().count(token) for token in range(50)])
        expected.append(repeated - counts * frequency - (counts > 0) * presence)
    penalties = torch.tensor([(*row, prompt) for row, prompt in zip(rows, prompts, strict=True)])
    history = History(
        *(torch.as_tensor(each, dtype=torch.int32).to(device) for each in (tokens, slots, lengths))
    )
    scores = penalize(logits.to(device), penalties.to(device), history)
    torch.testing.assert_close(scores.cpu(), torch.stack(expected))
