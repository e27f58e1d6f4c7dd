"""Whether paired measurements show a gain, or only noise."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from servetune.tuner.trials.findings import Gain


def paired_gain(baseline: Sequence[float], challenger: Sequence[float]) -> Gain:
    """A t interval on the pairs' log ratios. Pairs that are close in time cancel drift."""
    log_ratios = np.log(np.divide(challenger, baseline))
    return gain_with_interval(log_ratios.mean(), log_ratios)


def gain_with_interval(log_ratio: float, influences: np.ndarray) -> Gain:
    """`influences` holds each independent unit's effect on the log ratio."""
    margin = stats.t.ppf(0.975, len(influences) - 1) * stats.sem(influences)
    return Gain(*(float(np.expm1(log_ratio + offset)) for offset in (0, -margin, margin)))
