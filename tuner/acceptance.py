"""Acceptance from pooled counts: rate = accepted / drafted, and length = 1 + accepted / rounds.

Rounds within a conversation are not independent, so every interval treats the conversation as its unit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy import stats

from servetune.runtime.request import EAGER, Round
from servetune.tuner.trial import Measurement, RequestRecord


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    length: float
    rate: float
    length_interval: tuple[float, float] | None  # 95%; None for a single conversation
    rate_interval: tuple[float, float] | None


def ratio_influence(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Each unit's first-order effect on log(sum / sum). Their standard error is that of the log ratio."""
    return numerators / numerators.mean() - denominators / denominators.mean()


def tokens_and_rounds(
    requests: Iterable[RequestRecord], keep: Callable[[Round], bool] = lambda _: True
) -> tuple[np.ndarray, np.ndarray]:
    """By conversation, in the order of their first requests."""
    produced: dict[int, list[int]] = defaultdict(list)
    for request in requests:
        produced[request.conversation] += [1 + r.accepted for r in request.rounds if keep(r)]
    return np.array(list(map(sum, produced.values()))), np.array(list(map(len, produced.values())))


def pooled(
    requests: Iterable[RequestRecord], draft_length: int, keep: Callable[[Round], bool] = lambda _: True
) -> Acceptance | None:
    """None if no round is kept."""
    tokens, rounds = tokens_and_rounds(requests, keep)
    if not rounds.any():
        return None
    tokens, rounds = tokens[rounds > 0], rounds[rounds > 0]
    length = float(tokens.sum() / rounds.sum())
    lengths = rates = None
    if len(rounds) > 1:
        margin = float(
            stats.t.ppf(0.975, len(rounds) - 1) * length * stats.sem(ratio_influence(tokens, rounds))
        )
        lengths = max(length - margin, 1.0), min(length + margin, 1.0 + draft_length)
        rates = (lengths[0] - 1) / draft_length, (lengths[1] - 1) / draft_length
    return Acceptance(int(rounds.sum()), length, (length - 1) / draft_length, lengths, rates)


def size_name(graph_size: int) -> str:
    return "eager" if graph_size == EAGER else str(graph_size)


def breakdown(measurement: Measurement, concurrency: int) -> dict[str, Any]:
    """The `acceptance` section of a result."""
    requests, draft_length = measurement.requests, measurement.draft_length
    rounds = [r for request in requests for r in request.rounds]

    def part(of: Sequence[RequestRecord] = requests, keep: Callable[[Round], bool] = lambda _: True) -> Any:
        found = pooled(of, draft_length, keep)
        return found and asdict(found)

    def at_size(size: int) -> Any:
        return part(keep=lambda r: r.graph_size == size)

    by_time = sorted(requests, key=lambda request: request.sent_s)
    return {
        "overall": part(),
        "by_position": [
            sum(r.accepted > i for r in rounds) / len(rounds) for i in range(draft_length) if rounds
        ],
        "by_graph_size": {size_name(size): at_size(size) for size in sorted({r.graph_size for r in rounds})},
        "first_round": part(by_time[:concurrency]),
        "steady_state": part(by_time[concurrency:]),
        "first_step": part(keep=lambda r: r.position == 1),
        "later_steps": part(keep=lambda r: r.position > 1),
    }
