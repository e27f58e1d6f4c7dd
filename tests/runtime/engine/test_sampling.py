import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from servetune.runtime.engine.sampling import sample
from servetune.runtime.engine.spec import Sampling
from tiny_models import generate, load, make_engine, random_prompts


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 0.9), (2.0, 0.5), (1.0, 1e-6)])
def test_samples_follow_the_distribution_that_transformers_samples(temperature, top_p, device):
    logits, draws = 2 * torch.randn(1, 50, device=device), 20_000
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits))
    expected = warped.softmax(-1)[0]
    evenly_spread = torch.arange(draws, device=device) / draws
    tokens = sample(logits.expand(draws, -1), evenly_spread, Sampling(temperature, top_p))
    frequencies = tokens.bincount(minlength=50) / draws
    torch.testing.assert_close(frequencies, expected, rtol=0, atol=2 / draws)
    assert not frequencies[expected == 0].any()


def test_extreme_draws_and_temperatures_stay_inside_the_nucleus(device):
    logits = torch.tensor([[-torch.inf, 3.0, 3.1, -40.0]] * 2, device=device)
    uniforms = torch.tensor([0.0, 1 - 2.0**-24], device=device)
    assert sample(logits, uniforms, Sampling(1.0, 0.9)).tolist() == [2, 1]
    assert sample(logits, uniforms, Sampling(1e-30)).tolist() == [2, 2]


def test_a_requests_samples_depend_on_its_seed_and_not_on_batching(checkpoints, device):
    model, prompts = load(checkpoints("llama"), device), random_prompts(1) * 6
    alone = generate(make_engine(model, max_batch=1, sampling=Sampling(0.8, 0.9)), prompts, 20)
    crowded = make_engine(model, 22, prefill_chunk=9, graph_sizes=(4, 8), sampling=Sampling(0.8, 0.9))
    assert generate(crowded, prompts, 20) == alone
    assert crowded.scheduler.preemptions
    assert len({tuple(tokens) for tokens in alone}) == 6
