"""A workload's config, turned into requests that the model can serve."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.scheduling.request import Request, Sampling
from servetune.tuner.base.identity import digest
from servetune.tuner.traffic.bundled import gsm8k_prompts, mt_bench_prompts
from servetune.tuner.traffic.encoding import PromptEncoder, TextModel, check_fits
from servetune.tuner.traffic.files import TrafficFile, read_traffic
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.settings import MAX_RANDOM_TOKENS, WorkloadConfig

_WARM_UP_TOKENS = 4
_LONG_RUN_S = 600


@dataclass(frozen=True)
class Conversation:
    opening: Request
    # The tokens before and after the first answer in the second turn's prompt. The answer goes between
    # them as it was generated, so that nothing is tokenised while the clock runs.
    follow_up: tuple[list[int], list[int]] | None = None
    answer: str | None = None

    @property
    def longest_prompt(self) -> int:
        if not self.follow_up:
            return len(self.opening.prompt)
        return max(len(self.opening.prompt), sum(map(len, self.follow_up)) + self.opening.max_tokens)

    def first_request(self) -> Request:
        return self.opening.fresh()

    def second_request(self, first: Request) -> Request | None:
        if not self.follow_up:
            return None
        before, after = self.follow_up
        answer = first.output if first.stop_tokens.isdisjoint(first.output[-1:]) else first.output[:-1]
        return replace(self.first_request(), prompt=before + answer + after, seed=first.seed + 1)


def prompts_digest(conversations: Sequence[Conversation]) -> str:
    return digest([(c.opening.prompt, c.opening.max_tokens, c.follow_up) for c in conversations])


def _sampling(workload: WorkloadConfig) -> Sampling:
    return Sampling(workload.temperature, workload.top_p)


def _file(workload: WorkloadConfig) -> TrafficFile:
    assert workload.path
    return read_traffic(workload.path, with_times=workload.replay)


def chosen_prompts(workload: WorkloadConfig) -> list[Prompt]:
    bundled = mt_bench_prompts if workload.name == "mt_bench" else gsm8k_prompts
    prompts = _file(workload).prompts if workload.path else bundled()
    if workload.requests > len(prompts):
        raise BadInput(
            f"workload.requests: {workload.requests} is more than the {len(prompts)} prompts of "
            f"{workload.path or workload.name}. Ask for at most that many."
        )
    return prompts[: workload.requests]


def arrival_times(workload: WorkloadConfig, seed: int) -> list[float] | None:
    """None for a closed loop. A file's gaps, or else gamma-distributed ones as in `vllm bench serve`, are
    scaled so that their mean is exactly 1 / rate."""
    if workload.replay:
        gaps = np.diff([prompt.arrival_s or 0 for prompt in chosen_prompts(workload)])
    elif workload.rate:
        gaps = np.random.default_rng(seed).gamma(workload.burstiness, size=workload.requests - 1)
    else:
        return None
    scale = len(gaps) / gaps.sum() / workload.rate if workload.rate and gaps.any() else 1
    return [0.0, *(gaps.cumsum() * scale).tolist()]


def _file_notices(workload: WorkloadConfig, seed: int) -> list[Notice]:
    if not workload.path:
        return []
    notices = _file(workload).notices(workload.model_dump(include={"temperature", "top_p", "ignore_eos"}))
    seconds = (arrival_times(workload, seed) or [0])[-1]
    long = f"The requests arrive over {seconds / 60:,.0f} minutes. See workload.rate and workload.requests."
    return [*notices, long] if seconds > _LONG_RUN_S else notices


def build_conversations(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Conversation]:
    return conversations_and_notices(workload, model, seed)[0]


def conversations_and_notices(
    workload: WorkloadConfig, model: TextModel, seed: int
) -> tuple[list[Conversation], list[Notice]]:
    rng = random.Random(seed)
    if workload.name == "synthetic":
        return [Conversation(request) for request in _synthetic(workload, model, rng)], []
    prompts, conversations = chosen_prompts(workload), []
    encoder = PromptEncoder(model, prompts[0].source, workload.chat_template)
    for prompt in prompts:
        max_tokens = min(prompt.max_tokens or workload.max_tokens, workload.max_tokens)
        if isinstance(prompt.content, int):
            length = min(prompt.content, workload.prompt_tokens)
            check_fits(prompt.origin, length, max_tokens, model, prompt_key="workload.prompt_tokens")
            ids = rng.choices(range(model.vocab_size), k=length)
        else:
            ids = encoder.token_ids(prompt, max_tokens)
        runs_to_its_cap = workload.ignore_eos or isinstance(prompt.content, int)
        stop_tokens = frozenset() if runs_to_its_cap else model.stop_tokens
        opening = Request(ids, max_tokens, stop_tokens, rng.getrandbits(63), _sampling(workload))
        conversations.append(Conversation(opening, encoder.follow_up(prompt, max_tokens), prompt.answer))
        check_fits(prompt.origin, conversations[-1].longest_prompt, max_tokens, model)
    return conversations, [*_file_notices(workload, seed), *encoder.notices()]


def warm_up_of(conversations: Sequence[Conversation], count: int) -> list[Conversation]:
    return [
        Conversation(replace(c.opening, max_tokens=min(c.opening.max_tokens, _WARM_UP_TOKENS)))
        for c in conversations[:count]
    ]


def _synthetic(workload: WorkloadConfig, model: TextModel, rng: random.Random) -> list[Request]:
    def length(longest: int) -> int:
        return rng.randint(max(1, round(longest * (1 - workload.length_spread))), longest)

    check_fits("workload.prompt_tokens", workload.prompt_tokens, workload.max_tokens, model)
    if workload.requests * workload.prompt_tokens > MAX_RANDOM_TOKENS:
        raise BadInput(
            f"workload.requests times workload.prompt_tokens is over {MAX_RANDOM_TOKENS}. Lower either."
        )
    return [
        Request(
            rng.choices(range(model.vocab_size), k=length(workload.prompt_tokens)),
            length(workload.max_tokens),
            seed=rng.getrandbits(63),
            sampling=_sampling(workload),
        )
        for _ in range(workload.requests)
    ]
