"""Random prompts of set lengths."""

import random

from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Request
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.traffic.encoding import TextModel, check_fits
from servetune.tuner.traffic.prefixes import shared_tokens
from servetune.tuner.traffic.settings import MAX_RANDOM_TOKENS, WorkloadConfig


def synthetic_conversations(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Conversation]:
    """The requests join the groups in turn, and no prompt is shorter than its group's prefix."""
    check_fits("workload.prompt_tokens", workload.prompt_tokens, workload.max_tokens, model)
    if workload.requests * workload.prompt_tokens > MAX_RANDOM_TOKENS:
        raise BadInput(
            f"workload.requests times workload.prompt_tokens is over {MAX_RANDOM_TOKENS}. Lower either."
        )
    rng, shared = random.Random(seed), workload.shared_prefix
    prefixes = [
        shared_tokens(f"group {group}", shared, model.vocab_size, seed)
        for group in range(min(workload.prefix_groups, workload.requests))
    ]

    def length(longest: int, least: int = 0) -> int:
        return rng.randint(max(1, least, round(longest * (1 - workload.length_spread))), longest)

    def request(prefix: list[int]) -> Request:
        own = rng.choices(range(model.vocab_size), k=length(workload.prompt_tokens, shared) - shared)
        max_tokens = length(workload.max_tokens)
        return Request(prefix + own, max_tokens, seed=rng.getrandbits(63), sampling=workload.sampling)

    return [Conversation((Turn(request(prefixes[n % len(prefixes)])),)) for n in range(workload.requests)]
