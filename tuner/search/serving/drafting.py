"""How many tokens a step yields at each draft length."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from servetune.tuner.analysis.reference import Counts
from servetune.tuner.jobs.judge import Judge
from servetune.tuner.search.serving.speculation import scheduled_draft
from servetune.tuner.trials.trial import Trial


class Drafting(NamedTuple):
    """What a schedule is solved from, beside the steps' costs."""

    name: str  # of the draft
    yields: Mapping[int, float]  # by draft length, a request's tokens in a step


def measured_drafting(trial: Trial, choices: Mapping[str, Sequence[Any]], judge: Judge) -> Drafting | None:
    """Acceptance is that of the longest length's control, which that length's trials need anyway."""
    config = trial.config
    if not (name := scheduled_draft(config, choices)):
        return None
    lengths = sorted({0, 1, *config.search.draft_lengths, *config.draft.lengths})
    draft = config.draft.model_copy(update={"name": name, "length": lengths[-1], "schedule": None})
    counts = judge.control(trial, draft)
    return Drafting(name, tokens_per_step(counts, lengths)) if any(r.rounds for r in counts) else None


def tokens_per_step(requests: Sequence[Counts], lengths: Collection[int]) -> dict[int, float]:
    """What a request would get at each length, from a run at the longest.

    Hits come in streaks, and a shorter draft takes more rounds over the same streak. Cutting each round
    short instead would overlook those rounds, and undervalue short drafts.
    """
    full = 1 + max(lengths)
    steps = [tokens for request in requests for tokens in _tokens_by_step(request)]
    # The last token of a full step was never drafted. It is taken to miss as often as the next one does.
    after_full = [tokens for before, tokens in pairwise(steps) if before == full]
    unseen_miss_rate = after_full.count(1) / max(len(after_full), 1)
    streaks, unseen_misses = [0], 0.0  # in tokens, with the miss that ends each
    for tokens in steps:
        streaks[-1] += tokens
        if tokens < full:
            streaks.append(0)
        elif (unseen_misses := unseen_misses + unseen_miss_rate) >= 1:
            unseen_misses -= 1
            streaks.append(0)
    return {n: sum(streaks) / sum(math.ceil(streak / (1 + n)) for streak in streaks) for n in lengths}


def _tokens_by_step(request: Counts) -> Iterator[int]:
    """A step without drafts is no round, and yields one token."""
    position = 1
    for one in request.rounds:
        yield from [1] * (one.position - position)
        yield 1 + one.accepted
        position = one.position + 1 + one.accepted
    yield from [1] * (len(request.output) - position)
