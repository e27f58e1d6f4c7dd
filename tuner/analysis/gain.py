"""Whether paired measurements show a gain, or only noise."""

from collections.abc import Sequence

import numpy as np
import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.tuner.trials.findings import Gain


def paired_gain(baseline: Sequence[float], challenger: Sequence[float]) -> Gain:
    """A t interval on the pairs' log ratios. Pairs that are close in time cancel drift."""
    log_ratios = np.log(np.divide(challenger, baseline))
    return gain_with_interval(log_ratios.mean(), log_ratios)


def gain_with_interval(log_ratio: float, influences: np.ndarray) -> Gain:
    """`influences` holds each independent unit's effect on the log ratio."""
    margin = scipy.stats.t.ppf(0.975, len(influences) - 1) * scipy.stats.sem(influences)
    return gain_within(log_ratio, margin)


def gain_over_starts(baseline: Sequence[float], challenger: Sequence[float], starts: int) -> Gain:
    """Repeats inside a start share its luck, so the start is the unit of this t interval.

    So few starts may agree by chance. Their variance therefore counts as at least what the repeats show.
    """
    logs = np.log([baseline, challenger]).reshape(2, starts, -1)
    means, repeats = logs.mean(axis=2), logs.shape[2]
    within = logs.var(axis=2, ddof=1).mean() / repeats if repeats > 1 else 0
    variance = max(means.var(axis=1, ddof=1).mean(), within)
    log_ratio = means[1].mean() - means[0].mean()
    margin = scipy.stats.t.ppf(0.975, 2 * (starts - 1)) * np.sqrt(2 * variance / starts)
    return gain_within(log_ratio, margin)


def gain_within(log_ratio: float, margin: float) -> Gain:
    """`margin` is half of the log ratio's interval."""
    return Gain(*(float(np.expm1(log_ratio + offset)) for offset in (0, -margin, margin)))
