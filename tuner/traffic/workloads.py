"""A workload's config, turned into requests that the model can serve."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.tuner.base.identity import digest
from servetune.tuner.traffic.builder import ConversationBuilder
from servetune.tuner.traffic.bundled import BUNDLED
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.traffic.encoding import TextModel
from servetune.tuner.traffic.files import TrafficFile, read_traffic
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.sampling import KNOWN_SETTINGS
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.synthetic import synthetic_conversations
from servetune.tuner.traffic.workload_notes import on_the_file, on_the_keys

_WARM_UP_TOKENS = 4
_LONG_RUN_S = 600


def prompts_digest(conversations: Sequence[Conversation]) -> str:
    """Of what is sent, but not when. References and studies hold it."""
    return digest([list(_described(conversation.turns)) for conversation in conversations])


def _described(turns: Sequence[Turn]) -> Iterator[Any]:
    """Format 1 knew a second turn with the first one's cap, and no settings. Only what is more adds to it."""
    opening = turns[0].request
    yield from (opening.prompt, opening.max_tokens)
    yield [part for part in turns[1].parts if isinstance(part, list)] if len(turns) > 1 else None
    for index, turn in enumerate(turns):
        request = turn.request
        if index > 1 or (index and (request.prompt or request.max_tokens != opening.max_tokens)):
            yield index, request.prompt, turn.parts, request.max_tokens
        names = (name for name in KNOWN_SETTINGS if name in turn.settings and name != "cache_salt")
        if settings := {name: turn.settings[name] for name in names}:
            yield index, settings, request.seed if request.sampling.temperature else None


def _file(workload: WorkloadConfig) -> TrafficFile:
    assert workload.path
    return read_traffic(workload.path, with_times=workload.replay)


def chosen_prompts(workload: WorkloadConfig) -> list[Prompt]:
    """The first request of each conversation."""
    prompts = _file(workload).openings(workload.turns) if workload.path else BUNDLED[workload.name]()
    if workload.requests > len(prompts):
        raise BadInput(
            f"workload.requests: {workload.requests} is more than the {len(prompts)} prompts of "
            f"{workload.path or workload.name}. Ask for at most that many."
        )
    return prompts[: workload.requests]


def has_made_up_prompts(workload: WorkloadConfig) -> bool:
    """Some are random tokens, of which only the number is real."""
    if workload.path:
        return any(isinstance(prompt.content, int) for prompt in chosen_prompts(workload))
    return workload.name == "synthetic"


def arrival_times(workload: WorkloadConfig, seed: int) -> list[float] | None:
    """None for a closed loop. A file's gaps, or else gamma-distributed ones as in `vllm bench serve`, are
    scaled so that their mean is exactly 1 / rate."""
    if workload.is_closed_loop:
        return None
    gaps = _gaps(workload, seed)
    return [0.0, *(gaps.cumsum() * _time_scale(workload, gaps)).tolist()]


def _gaps(workload: WorkloadConfig, seed: int) -> np.ndarray:
    if workload.replay:
        times = np.array([prompt.arrival_s for prompt in chosen_prompts(workload)], float)
        return np.diff(np.fmax.accumulate(times))  # a row with no time comes with the one before it
    return np.random.default_rng(seed).gamma(workload.burstiness, size=workload.requests - 1)


def _time_scale(workload: WorkloadConfig, gaps: np.ndarray) -> float:
    return float(len(gaps) / gaps.sum() / workload.rate) if workload.rate and gaps.any() else 1


def build_conversations(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Conversation]:
    return conversations_and_notices(workload, model, seed)[0]


def conversations_and_notices(
    workload: WorkloadConfig, model: TextModel, seed: int
) -> tuple[list[Conversation], list[Notice]]:
    if workload.name == "synthetic":
        conversations = synthetic_conversations(workload, model, seed)
        return conversations, list(on_the_keys(workload, conversations, None))
    prompts, file = chosen_prompts(workload), _file(workload) if workload.path else None
    extras = file.extras(prompts, workload.row_sampling, workload.hash_ids) if file else {}
    builder = ConversationBuilder(workload, model, seed, prompts[0].source, extras)
    time_scale = _time_scale(workload, _gaps(workload, seed)) if workload.replay else 0
    conversations = [builder.conversation(prompt, time_scale) for prompt in prompts]
    notices = [*on_the_keys(workload, conversations, file), *builder.notices()]
    if not file:
        return conversations, notices
    seconds = (arrival_times(workload, seed) or [0])[-1]
    long = f"The requests arrive over {seconds / 60:,.0f} minutes. See workload.rate and workload.requests."
    on_its_length = [long] if seconds > _LONG_RUN_S else []
    return conversations, [*on_the_file(workload, file), *on_its_length, *notices]


def salted(conversations: Sequence[Conversation], salt: str) -> list[Conversation]:
    """Their first requests, which then share no cached prefix with those of another salt."""
    return [
        Conversation((replace(each.turns[0], request=replace(each.opening, cache_salt=salt)),))
        for each in conversations
    ]


def warm_up_of(conversations: Sequence[Conversation], count: int) -> list[Conversation]:
    brief = salted(conversations[:count], "warm-up")
    for each in brief:
        each.opening.max_tokens = min(each.opening.max_tokens, _WARM_UP_TOKENS)
    return brief
