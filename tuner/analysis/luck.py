"""How lucky each run was in its random arrivals and lengths, which make most of a capacity's noise.

A logistic model learns how a request's chance of a miss follows the load that arrived around it. Its mean
over a run, against its mean over a long stream of such traffic, is that run's luck. This is the method of
control variates: a model that explains little corrects little, and what it leaves widens the interval.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy  # its submodules take seconds, and so load only when they are used

from servetune.tuner.analysis.attainment import RateRun

# In mean gaps between arrivals. A search sees too few longer swings to learn from.
_SPANS_BEFORE, _SPAN_AFTER = (4, 16, 64), 16
_STREAM, _STRIDE = 200_000, 8  # requests; neighbours meet much the same load, so few are looked at
_FEWEST_REQUESTS, _FEWEST_MISSES = 1000, 50  # to learn from
_RIDGE, _NEWTON_STEPS = 50, 6


@dataclass(frozen=True)
class Luck:
    """By a run's place in the list. One that does not know its traffic is left out."""

    log_odds: Mapping[int, float] = field(default_factory=dict)  # of a miss, above those of a long run
    scores: Mapping[int, np.ndarray] = field(default_factory=dict)  # the same, for each counted request
    lengths_error: float = 0  # of the stream's mean lengths, which are only a sample's, as a share

    def surprises(self, n: int, run: RateRun, places: Sequence[int], share: float) -> np.ndarray:
        """For each counted request, 1 at `places`, less its chance of that if `share` is the mean chance."""
        seen = np.bincount(np.array(places, int), minlength=run.counted)
        if n not in self.scores:
            return seen - share
        scores, expit = self.scores[n], scipy.special.expit
        reach = abs(scores).max() + abs(scipy.special.logit(share)) + 1
        level = scipy.optimize.brentq(lambda x: expit(scores + x).mean() - share, -reach, reach, xtol=1e-3)
        return np.asarray(seen - expit(scores + level))


def luck_of(runs: Sequence[RateRun], weights: np.ndarray, burstiness: float) -> Luck:
    """`weights` say how much each run teaches."""
    known = {n: (run, run.traffic) for n, run in enumerate(runs) if run.traffic}
    taught = sum(weights[n] * np.array([run.counted, len(run.missed)]) for n, (run, _) in known.items())
    if len(known) < 3 or not np.all(taught >= np.array([_FEWEST_REQUESTS, _FEWEST_MISSES])):
        return Luck()
    lengths = np.concatenate([traffic.lengths for _, traffic in known.values()])
    usual, rng = np.maximum(lengths.mean(0), 1), np.random.default_rng(0)
    # In mean gaps, a request lives as long as there are requests in flight. Those in a queue do not count.
    life = np.average(
        [run.in_flight for run in runs], weights=[r.counted * r.attainment**4 + 1e-9 for r in runs]
    )
    times = rng.gamma(burstiness, 1 / burstiness, _STREAM).cumsum()
    stream = _loads(times, rng.choice(lengths, _STREAM) / usual, life, slice(0, None, _STRIDE))
    centre, spread = stream.mean(0), stream.std(0) + 1e-9
    stream, loads = (stream - centre) / spread, {}
    for n, (run, traffic) in known.items():
        times = np.multiply(traffic.sent_s, run.rate or 0)
        counted = slice(traffic.first_counted, traffic.first_counted + run.counted)
        loads[n] = (_loads(times, np.array(traffic.lengths) / usual, life, counted) - centre) / spread

    log_rates = np.log([run.rate or 1 for run in runs])
    line = np.c_[np.ones(len(runs)), log_rates - np.average(log_rates, weights=weights)]
    owners = np.repeat(list(known), [run.counted for run, _ in known.values()])
    design = np.c_[line[owners], np.concatenate(list(loads.values()))]
    missed = np.concatenate([np.bincount(run.missed, minlength=run.counted) for run, _ in known.values()])
    log_odds, scores = {}, {}
    for n in known:
        # By a model of the other runs, since one that had seen this run would explain it too well.
        of_line, of_loads = np.split(_logistic(design, missed, weights[owners] * (owners != n)), [2])
        scores[n], level = loads[n] @ of_loads, line[n] @ of_line
        log_odds[n] = _pooled(level + scores[n]) - _pooled(level + stream @ of_loads)
    return Luck(log_odds, scores, float((lengths / usual).std(0).max() / np.sqrt(len(lengths))))


def _pooled(log_odds: np.ndarray) -> float:
    return float(scipy.special.logit(scipy.special.expit(log_odds).mean().clip(1e-6, 1 - 1e-6)))


def _loads(times: np.ndarray, lengths: np.ndarray, life: float, wanted: slice) -> np.ndarray:
    """For each wanted request, its lengths, and the surplus of prompt and output tokens around it.

    Times are in mean gaps and lengths in their means, so a usual tick brings one of each. A prompt is
    work at once, and an output is spread over its request's life.
    """
    ticks, (prompts, outputs) = (times - times[0]).astype(int), lengths.T
    end, lives = ticks[-1] + 1, np.ceil(outputs * life).astype(int).clip(1)
    starting, ending = (np.bincount(at, outputs / lives, end)[:end] for at in (ticks, ticks + lives))
    surplus = np.array([np.bincount(ticks, prompts), (starting - ending).cumsum()]) - 1

    def smoothed(series: np.ndarray, span: int) -> np.ndarray:
        return np.asarray(scipy.signal.lfilter([1 / span], [1, 1 / span - 1], series))

    before = (smoothed(surplus, span) for span in _SPANS_BEFORE)
    after = smoothed(surplus[:, ::-1], _SPAN_AFTER)[:, ::-1]
    return np.column_stack(
        [np.log1p(lengths[wanted]), *(rows[:, ticks[wanted]].T for rows in (*before, after))]
    )


def _logistic(design: np.ndarray, missed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By Newton's method. The first two columns are the line over the rate, which is hardly held back."""
    ridge = np.diag([0.01, 0.01, *[_RIDGE] * (design.shape[1] - 2)])
    found = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = scipy.special.expit(design @ found)
        curvature = (design.T * (weights * chances * (1 - chances))) @ design + ridge
        found += np.linalg.solve(curvature, design.T @ (weights * (missed - chances)) - ridge @ found)
    return found
