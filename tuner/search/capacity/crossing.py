"""A trial's capacity on one sequence of arrivals, which is sped up or slowed down.

Most of a capacity's noise is the luck of its arrivals. On the same ones, latency rises smoothly with the
rate, and a few short runs tell two configs apart. Such a rate serves only to rank them.
"""

import math
from dataclasses import dataclass

from servetune.tuner.analysis.attainment import RateRun
from servetune.tuner.search.capacity.rates import RateRuns

_NARROW = 1.06  # the ratio of two rates that are close enough to interpolate between
_MOST_RUNS = 12


@dataclass
class Crossing(RateRuns):
    def find(self, rate: float, count: int, draw: int, step: float, must_hold: bool = False) -> float | None:
        """0 if no rate holds. None if it `must_hold` the first rate and does not, or the client lags.

        Each `step` is the square of the one before it.
        """
        for _ in range(_MOST_RUNS):
            self.offer(self.within_the_clients_reach(rate), count, draw)
            if self.has_a_slow_client or (must_hold and self.runs and not self.held):
                return None
            if self.is_hopeless() or self.is_unreachable():
                break
            if self.is_bracketed:
                low, high, share = self._bracket()
                if high / low <= _NARROW:
                    break
                rate = low * (high / low) ** min(max(share, 0.25), 0.75)
            elif self.runs:
                rate, step = rate * step if self.held else rate / step, min(step**2, 2)
        if not self.is_bracketed:
            return self.highest_held or 0
        low, high, share = self._bracket()
        return float(low * (high / low) ** share)

    def _bracket(self) -> tuple[float, float, float]:
        """The two rates, and how far between them the latency meets its limit."""
        below = max(self.held, key=_rate)
        above = min((run for run in self.runs if _rate(run) > _rate(below)), key=_rate, default=below)
        if above.strain <= 1:  # it is the backlog that binds
            return _rate(below), _rate(above), 0.5
        margin = -math.log(max(below.strain, 1e-3))
        return _rate(below), _rate(above), margin / (margin + math.log(above.strain))


def _rate(run: RateRun) -> float:
    return run.rate or 0
