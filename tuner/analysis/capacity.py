"""The rate at which the share of good requests crosses its target, from runs at several rates.

Near that rate, the log odds of a miss rise with the log of the rate as a line does. Each pair of a crossing
and a slope is weighed by how well it explains the runs. Misses come in bursts, which grow longer as they grow
more common. So a run's share of misses is taken to be Tweedie-distributed, with a variance that follows its
mean to the power 1.5, and whose size is estimated from batches of requests.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules take seconds, and so load only when they are used

from servetune.tuner.analysis.attainment import RateRun
from servetune.tuner.analysis.luck import Luck, luck_of

_SLOPES = np.geomspace(2, 50, 12)  # random arrivals blur even a hard limit
# A shallow line leaves its crossing far more room than a steep one, which is no reason to believe in it.
_SLOPE_WEIGHTS = np.minimum(_SLOPES, 20)
_CROSSINGS = 200
_REACH = math.log(2)  # beyond the rates that were tried
_NEAR = 0.4  # in log rate; the line is not trusted much further from the crossing
_SHORT = 0.5  # of the longest run; the queue of a shorter one has had too little time to form
_ASSUMED = 0.15  # the trust in misses that only a growing backlog foretells; a batch may just be filling
_STRAY = 1 / 30  # of the misses that are allowed; this many may come at any rate
_FEWEST_BATCHES = 5
_MARGIN = 1.5  # on the length of a burst, since the longest ones are rare and mostly unseen
_PER_LENGTH = 1.5  # the capacity's error for each error of the mean length, since waits grow with lengths too


@dataclass(frozen=True)
class Estimate:
    _log_rates: np.ndarray
    _cumulative: np.ndarray
    burst: float  # the requests that are worth one independent request
    slope: float  # of the log odds of a miss, over the log of the rate

    def quantile(self, share: float) -> float:
        return math.exp(np.interp(share, self._cumulative, self._log_rates))

    def rate_at(self, log_odds: float) -> float:
        """Where the log odds of a miss are this far above those at the crossing."""
        return self.rate * math.exp(np.clip(log_odds / self.slope, -_NEAR, _NEAR))

    @property
    def rate(self) -> float:
        return self.quantile(0.5)

    @property
    def low(self) -> float:
        return self.quantile(0.025)

    @property
    def high(self) -> float:
        return self.quantile(0.975)

    @property
    def is_shallow(self) -> bool:
        """Its slope is about the least that is tried, so the true line may be flatter and cross far lower."""
        return bool(self.slope < 1.5 * _SLOPES[0])

    @property
    def width(self) -> float:
        return (self.high - self.low) / self.rate


def estimate(runs: Sequence[RateRun], attainment: float, burstiness: float | None = None) -> Estimate:
    """Each run has a rate. A first, coarse fit says which of them lie near the crossing.

    With the `burstiness` of random arrivals, each run is corrected for its luck.
    """
    at, counts = np.log([run.rate or math.nan for run in runs]), np.array([run.counted for run in runs])
    is_overloaded = [run.was_stopped or run.is_growing for run in runs]
    trust = np.where(is_overloaded, 1, np.minimum(counts / (_SHORT * counts.max()), 1) ** 2)
    trust *= [_ASSUMED if run.miss_share > 1 - run.attainment else 1 for run in runs]
    crossings = np.linspace(at.min() - _REACH, at.max() + _REACH, _CROSSINGS)
    coarse = _fitted(runs, at, trust, Luck(), 1 - attainment, crossings)
    low, centre, high = np.log([coarse.low, coarse.rate, coarse.high])
    reach = max(2 * (high - low), _NEAR)
    crossings = np.linspace(max(low - reach, crossings[0]), min(high + reach, crossings[-1]), 2 * _CROSSINGS)
    weights = trust / (1 + ((at - centre) / _NEAR) ** 4)
    luck = luck_of(runs, weights, burstiness) if burstiness else Luck()
    return _fitted(runs, at, weights, luck, 1 - attainment, crossings)


def _fitted(
    runs: Sequence[RateRun],
    at: np.ndarray,
    weights: np.ndarray,
    luck: Luck,
    allowed: float,
    crossings: np.ndarray,
) -> Estimate:
    logits = scipy.special.logit(allowed) + _SLOPES[:, None, None] * (at - crossings[:, None])
    logits += [luck.log_odds.get(n, 0) for n in range(len(runs))]
    modelled = np.maximum(scipy.special.expit(logits), _STRAY * allowed)
    seen = np.array([run.miss_share for run in runs])
    deviance = 4 * (np.sqrt(seen) - np.sqrt(modelled)) ** 2 * modelled / _variance(modelled, allowed)
    misfit = (weights * [run.counted for run in runs] * deviance).sum(-1) / 2
    burst = _burst(runs, weights, luck, allowed, modelled[np.unravel_index(misfit.argmin(), misfit.shape)])
    belief = _SLOPE_WEIGHTS[:, None] * np.exp((misfit.min() - misfit) / (_MARGIN * burst))
    belief *= _below_the_throughput(runs, allowed, crossings)
    density, slope = belief.sum(0), math.exp(np.average(np.log(_SLOPES), weights=belief.sum(1)))
    if blur := _PER_LENGTH * luck.lengths_error / (crossings[1] - crossings[0]):
        density = scipy.ndimage.gaussian_filter1d(density, blur, mode="constant")
    return Estimate(crossings, (density.cumsum() - density / 2) / density.sum(), burst, slope)


def _variance(share: np.ndarray, allowed: float) -> np.ndarray:
    """At the crossing, it is that of one independent request."""
    return (share / allowed) ** 1.5 * allowed * (1 - allowed)


def _below_the_throughput(runs: Sequence[RateRun], allowed: float, crossings: np.ndarray) -> np.ndarray:
    """Under loose limits a backlog can grow without a miss. Such a run shows the most that is served."""
    long = _SHORT * max(run.counted for run in runs)
    full = [run for run in runs if run.is_growing and run.attainment >= 1 - allowed and run.counted >= long]
    if not full:
        return np.ones(len(crossings))
    run = max(full, key=lambda run: run.served_rate)
    error = math.sqrt(2 / run.counted) + run.in_flight / run.counted / 2
    return np.maximum(scipy.special.ndtr((math.log(run.served_rate) - crossings) / error), 1e-200)


def _burst(
    runs: Sequence[RateRun], weights: np.ndarray, luck: Luck, allowed: float, expected: np.ndarray
) -> float:
    """How much more the misses of a batch of requests vary than independent ones would, at the worst size.

    What the traffic foretells is no noise. A run may show few misses and short bursts by chance, so its
    slowest requests are looked at too.
    """
    bursts, chances = [1.0], _variance(expected, allowed)
    near = [n for n, share in enumerate(expected) if share <= (1 + allowed) / 2]
    surprises = {
        n: (
            luck.surprises(n, runs[n], runs[n].missed, expected[n]),
            luck.surprises(n, runs[n], runs[n].slowest, allowed),
        )
        for n in near
    }
    for power in range(math.ceil(math.log(max(run.counted for run in runs), 4)) + 1):
        of_misses, of_slowest, batches = np.zeros(2), np.zeros(2), 0.0
        for n in near:
            counted, weight = runs[n].counted, weights[n]
            count = max(counted // 4**power, 1)
            misses, slowest = (np.bincount(np.arange(counted) * count // counted, s) for s in surprises[n])
            of_misses += weight * (misses**2).sum(), weight * counted * chances[n]
            of_slowest += (
                weight * count * slowest.var(),
                weight * (counted - counted / count) * allowed * (1 - allowed),
            )
            batches += weight * count
        if batches >= _FEWEST_BATCHES:
            bursts += [spread / chance for spread, chance in (of_misses, of_slowest) if chance > 1]
    return max(bursts)
