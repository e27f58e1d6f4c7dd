"""Acceptance from pooled counts: rate = accepted / drafted, and length = 1 + accepted / rounds.

Rounds within a conversation are not independent, so every interval treats the conversation as its unit.
Where a server counts whole blocks of conversations, the block is the unit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.runtime.scheduling.request import EAGER, Round
from servetune.tuner.trials.findings import Acceptance, AcceptanceBreakdown
from servetune.tuner.trials.measurement import DraftCounts, Measurement, RequestRecord


def ratio_influence(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Each unit's first-order effect on log(sum / sum). Their standard error is that of the log ratio."""
    return numerators / numerators.mean() - denominators / denominators.mean()


class Counted(Protocol):
    @property
    def conversation(self) -> int: ...
    @property
    def rounds(self) -> Sequence[Round]: ...
    @property
    def tally(self) -> DraftCounts | None: ...


def _tokens_and_rounds(request: Counted, keep: Callable[[Round], bool] | None = None) -> tuple[int, int]:
    if request.tally and not keep:
        return request.tally.rounds + request.tally.accepted, request.tally.rounds
    kept = list(filter(keep, request.rounds))
    return sum(1 + r.accepted for r in kept), len(kept)


def paired_units(ours: Sequence[Counted], theirs: Sequence[Counted]) -> dict[int, np.ndarray]:
    """Our tokens and rounds, then theirs, in the smallest units that both runs have counted."""
    conversations = sorted({request.conversation for request in ours})
    joined: set[int] = set()  # to the conversation before
    uncounted: set[int] = set()
    for side in (ours, theirs):
        if spans := [range(r.conversation, r.conversation + r.tally.conversations) for r in side if r.tally]:
            joined.update(*(span[1:] for span in spans))
            uncounted |= set(conversations).difference(*spans)
    unit_of: dict[int, int] = {}
    for conversation in conversations:
        unit_of[conversation] = unit_of[conversation - 1] if conversation in joined else conversation
    units = {unit: [0, 0, 0, 0] for unit in unit_of.values()}
    for offset, side in ((0, ours), (2, theirs)):
        for request in side:
            for column, count in enumerate(_tokens_and_rounds(request), offset):
                units[unit_of[request.conversation]][column] += count
    left_out = {unit_of[conversation] for conversation in uncounted}
    return {unit: np.array(counts, float) for unit, counts in units.items() if unit not in left_out}


def _drafted(request: Counted, draft_length: int, keep: Callable[[Round], bool] | None = None) -> int:
    if request.tally and not keep:
        return request.tally.drafted
    return sum(r.drafted or draft_length for r in filter(keep, request.rounds))


def mean_drafts(runs: Sequence[Measurement]) -> float:
    """In a round. The runs must have one."""
    drafted = sum(_drafted(request, run.draft_length) for run in runs for request in run.requests)
    return drafted / sum(_tokens_and_rounds(request)[1] for run in runs for request in run.requests)


def pooled(
    requests: Iterable[RequestRecord], draft_length: int, keep: Callable[[Round], bool] | None = None
) -> Acceptance | None:
    """None if no round is kept. A server's counts cannot be filtered, so with `keep` they give None."""
    counts: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for request in requests:
        found = *_tokens_and_rounds(request, keep), _drafted(request, draft_length, keep)
        counts[request.conversation].append(found)
    units = np.array([list(map(sum, zip(*unit, strict=True))) for unit in counts.values()]).reshape(-1, 3)
    tokens, rounds, drafted = units[units[:, 1] > 0].T
    if not len(rounds):
        return None
    accepted, length = tokens - rounds, float(tokens.sum() / rounds.sum())
    rate = float(accepted.sum() / max(drafted.sum(), 1))
    if len(rounds) == 1:
        return Acceptance(int(rounds.sum()), length, rate, None, None)
    lengths = _interval(tokens, rounds, 1.0, 1.0 + draft_length)
    rates = _interval(accepted, drafted, 0.0, 1.0) if rate else (0.0, 0.0)
    return Acceptance(int(rounds.sum()), length, rate, lengths, rates)


def _interval(
    numerators: np.ndarray, denominators: np.ndarray, least: float, most: float
) -> tuple[float, float]:
    """The 95% one of their sums' ratio."""
    ratio = float(numerators.sum() / denominators.sum())
    error = ratio * scipy.stats.sem(ratio_influence(numerators, denominators))
    margin = float(scipy.stats.t.ppf(0.975, len(numerators) - 1) * error)
    return max(ratio - margin, least), min(ratio + margin, most)


def size_name(graph_size: int) -> str:
    return "eager" if graph_size == EAGER else str(graph_size)


def breakdown(measurement: Measurement, concurrency: int) -> AcceptanceBreakdown:
    requests, length = measurement.requests, measurement.draft_length

    def at_size(size: int) -> Acceptance:
        found = pooled(requests, length, lambda r: r.graph_size == size)
        assert found
        return found

    sizes = sorted({r.graph_size for request in requests for r in request.rounds})
    in_blocks = any(request.tally and request.tally.conversations > 1 for request in requests)
    by_time = [] if in_blocks else sorted(requests, key=lambda request: request.sent_s)
    return AcceptanceBreakdown(
        overall=pooled(requests, length),
        by_position=by_position(measurement),
        by_graph_size={size_name(size): at_size(size) for size in sizes},
        first_round=pooled(by_time[:concurrency], length),
        steady_state=pooled(by_time[concurrency:], length),
        first_step=pooled(requests, length, lambda r: r.position == 1),
        later_steps=pooled(requests, length, lambda r: r.position > 1),
    )


def by_position(measurement: Measurement) -> list[float]:
    """Of the rounds that have each draft, the share that accept it. Empty if a server does not say."""
    requests, length = measurement.requests, measurement.draft_length
    tallies = [request.tally for request in requests if request.tally]
    if any(tally.accepted and not tally.by_position for tally in tallies):
        return []
    rounds, shares = Counter((r.accepted, r.drafted or length) for each in requests for r in each.rounds), []
    for i in range(length):
        had = sum(n for (_, drafted), n in rounds.items() if drafted > i) + sum(t.rounds for t in tallies)
        kept = sum(n for (accepted, _), n in rounds.items() if accepted > i)
        if had:
            shares.append((kept + sum(sum(t.by_position[i : i + 1]) for t in tallies)) / had)
    return shares
