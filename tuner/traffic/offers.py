"""A workload at another arrival rate, and for any number of requests."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.workloads import arrival_times


@dataclass(frozen=True)
class Offer:
    rate: float | None  # conversations a second; with None the loop is closed
    count: int  # of conversations
    clients: int
    draw: int = 0  # another number gives other arrivals, and another order
    most_misses: float = math.inf  # once more requests have missed the goodput limits, no other is sent
    is_the_workload: bool = False  # each of its conversations, in its own order, as a reference has them


def offered(
    conversations: Sequence[Conversation], workload: WorkloadConfig, seed: int, offer: Offer | None
) -> tuple[Sequence[Conversation], list[float] | None]:
    """What is sent, and when. A trace keeps its order and its bursts, and begins again when it ends."""
    if not offer:
        return conversations, arrival_times(workload, seed)
    rng, size = random.Random(f"{seed} {offer.draw}"), len(conversations)
    is_shuffled = not (workload.replay or offer.is_the_workload)
    speed_up = offer.rate / own_rate(workload, seed) if workload.replay and offer.rate else 1
    sent = [
        _again(conversations[index], lap, speed_up)
        for lap in range(math.ceil(offer.count / size))
        for index in (rng.sample(range(size), size) if is_shuffled else range(size))
    ]
    return sent[: offer.count], _arrivals(workload, seed, offer) if offer.rate else None


def own_rate(workload: WorkloadConfig, seed: int) -> float:
    """Of a replay. It is endless if all requests arrive at once."""
    *_, last = arrival_times(workload, seed) or [0]
    return (workload.requests - 1) / last if last else math.inf


def _arrivals(workload: WorkloadConfig, seed: int, offer: Offer) -> list[float]:
    assert offer.rate
    if workload.replay or offer.is_the_workload:
        gaps = np.diff(arrival_times(workload.model_copy(update={"rate": 1.0}), seed) or ())
        gaps = np.resize([*gaps, 1.0], offer.count - 1)
    else:  # scaling these to their exact mean would take away the slow swings that fill a queue
        shape = workload.burstiness
        gaps = np.random.default_rng([seed, offer.draw]).gamma(shape, 1 / shape, offer.count - 1)
    return [0.0, *(gaps.cumsum() / offer.rate).tolist()]


def _again(conversation: Conversation, lap: int, speed_up: float) -> Conversation:
    """Each lap has a salt of its own, so that a prefix cache does not know its prompts already."""
    turns = [replace(turn, after_opening_s=turn.after_opening_s / speed_up) for turn in conversation.turns]
    if lap:
        salts = (f"{turn.request.cache_salt or ''} lap {lap}" for turn in turns)
        turns = [
            replace(turn, request=replace(turn.request, cache_salt=salt))
            for turn, salt in zip(turns, salts, strict=True)
        ]
    return replace(conversation, turns=tuple(turns))
