"""Which rate to offer next, and for how long: first to bracket the limit, and then to narrow it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.tuner.analysis.attainment import RateRun
from servetune.tuner.analysis.capacity import Estimate, estimate
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.offers import Offer
from servetune.tuner.traffic.settings import MAX_REQUESTS

Ending = Literal["narrow", "spent", "no_rate", "busy_client"]

_FEWEST_MISSES = 15  # that a run would have at the limit
_LATENCIES_IN_A_RUN, _BURSTS_IN_A_RUN = 8, 10
# A narrowing run gets these shares of the budget and of all requests so far, at least.
_OF_THE_BUDGET, _OF_THE_SPENT = 0.1, 0.35
_FEWEST_NARROWING_RUNS, _BURSTS_IN_ALL = 3, 80  # before an interval is believed
# Narrowing runs aim at the crossing, and one in four far above it, which shows how steep the limit is.
_LOG_ODDS_ABOVE = (0, 3, 0, 0)
_ALONE = 24  # requests, one at a time
_IDLE, _NEARLY_IDLE = 0.05, 0.3  # requests in flight; a lower rate would change nothing
_SHORT_RUN = 300  # counted requests; in fewer, a queue seldom reaches the length that it would keep
_MOST_LATE_RUNS = 3  # in which the client fell behind


@dataclass(frozen=True)
class Goal:
    attainment: float
    width: float
    most_requests: int
    lap: int | None = None  # the conversations of a trace, which is sent whole
    most_clients: int = MAX_REQUESTS
    burstiness: float | None = 1.0  # of random arrivals

    @classmethod
    def of(cls, config: Config) -> "Goal":
        capacity, lap = config.capacity, config.workload.requests if config.workload.replay else None
        burstiness = None if lap else config.workload.burstiness
        limits = capacity.attainment, capacity.width, capacity.max_requests
        return cls(*limits, lap, config.most_in_flight, burstiness)


@dataclass
class RateRuns:
    """One config's, with what any search for its capacity needs."""

    goal: Goal
    serve: Callable[[Offer], RateRun]
    runs: list[RateRun] = field(default_factory=list)  # that the answer is from
    late: list[RateRun] = field(default_factory=list)  # they missed while the client fell behind
    others: list[RateRun] = field(default_factory=list)
    alone: RateRun | None = None
    _fewest_laps: int = 1

    @property
    def spent(self) -> int:
        return sum(run.arrivals for run in (*self.runs, *self.late, *self.others))

    @property
    def held(self) -> list[RateRun]:
        return [run for run in self.runs if run.holds(self.goal.attainment)]

    @property
    def highest_held(self) -> float | None:
        return max((run.rate or 0 for run in self.held), default=None)

    @property
    def lowest_late(self) -> float:
        return min((run.rate or 0 for run in self.late), default=math.inf)

    @property
    def is_bracketed(self) -> bool:
        return 0 < len(self.held) < len(self.runs)

    @property
    def has_a_slow_client(self) -> bool:
        return len(self.late) >= _MOST_LATE_RUNS

    def first_guess(self, batch: int) -> float:
        """Most limits bind a little below the throughput of a full batch."""
        count = min(2 * batch, self.goal.most_requests // 5)
        self.others.append(self.serve(Offer(None, count, min(batch, count, self.goal.most_clients))))
        return 0.8 * self.others[-1].served_rate

    def offer(self, rate: float, count: int, draw: int) -> None:
        goal, allowed = self.goal, 1 - self.goal.attainment
        if goal.lap:
            count = goal.lap * max(round(count / goal.lap), self._fewest_laps)
        most_misses = min(3 * allowed, (1 + allowed) / 2) * count
        run = self.serve(Offer(float(f"{rate:.4g}"), count, min(goal.most_clients, count), draw, most_misses))
        if run.client_lag_ms and not run.holds(goal.attainment):
            self.late.append(run)
        elif count == goal.lap and run.is_growing and run.attainment >= goal.attainment:
            # The trace's own load may rise. A second lap shows whether the backlog goes again.
            self.others.append(run)
            self._fewest_laps = 2
            self.offer(rate, count, draw)
        else:
            self.runs.append(run)
            self._clear_swings()

    def _clear_swings(self) -> None:
        """A short run takes a batch's slow swing for growth. No backlog lasts below a served rate."""
        served = max(run.surely_served for run in (*self.runs, *self.others))
        self.runs = [replace(run, is_growing=False) if (run.rate or 0) < served else run for run in self.runs]

    def within_the_clients_reach(self, rate: float) -> float:
        """Half way to the lowest rate at which the client fell behind, if this one is beyond that."""
        ceiling = self.lowest_late
        floor = self.highest_held or ceiling / 4
        return min(rate, math.sqrt(floor * ceiling)) if floor < ceiling else rate

    def is_hopeless(self) -> bool:
        """No rate is better than one request at a time."""
        if self.held or not self.runs or (self.runs[0].rate or 0) < 2 * (self.runs[-1].rate or 0):
            return False
        if not self.alone:
            self.alone = self.serve(Offer(None, min(_ALONE, self.goal.most_requests), 1))
            self.others.append(self.alone)
        chance = scipy.stats.binom.sf(
            len(self.alone.missed) - 1, self.alone.counted, 1 - self.goal.attainment
        )
        idle = _IDLE if self.alone.attainment >= self.goal.attainment else _NEARLY_IDLE
        return bool(chance < 0.01 or self.runs[-1].in_flight < idle or self.spent >= self.goal.most_requests)

    def is_unreachable(self) -> bool:
        """Every rate held, and many of the last run's requests were in flight at once."""
        return len(self.held) == len(self.runs) > 1 and self.runs[-1].in_flight > self.runs[-1].arrivals / 4


@dataclass
class RateSearch(RateRuns):
    """Each run meets other arrivals, so that together they give an interval."""

    has_time: Callable[[], bool] = lambda: True

    @property
    def found(self) -> Estimate | None:
        return estimate(self.runs, self.goal.attainment, self.goal.burstiness) if self.is_bracketed else None

    @property
    def has_only_short_runs(self) -> bool:
        """A trace is the whole of its traffic, however short."""
        return not self.goal.lap and all(run.counted < _SHORT_RUN for run in self.runs)

    def run(self, rate: float) -> Ending:
        narrowing = 0
        while True:
            found, left = self.found, self.goal.most_requests - self.spent
            has_seen_enough = (
                found and narrowing >= _FEWEST_NARROWING_RUNS and self.spent >= _BURSTS_IN_ALL * found.burst
            )
            if found and has_seen_enough and not self.has_only_short_runs and found.width <= self.goal.width:
                return "narrow"
            if self.has_a_slow_client:
                return "busy_client"
            if self.is_hopeless():
                return "no_rate"
            is_spent = left < self._least_count() if found else left <= 0 and self.is_unreachable()
            if is_spent or (self.runs and not self.has_time()):
                return "spent"
            if found:
                rate = found.rate_at(_LOG_ODDS_ABOVE[narrowing % len(_LOG_ODDS_ABOVE)])
                count = min(self._count(found), left)
                narrowing += 1
            else:
                rate, count = self._outwards() if self.runs else rate, self._least_count()
                rate = self.within_the_clients_reach(rate)
            self.offer(rate, count, 1 + len(self.runs) + len(self.late) + len(self.others))

    def _least_count(self) -> int:
        busiest = max((run.in_flight for run in self.held or self.others[:1]), default=0)
        return self._affordable(
            max(_FEWEST_MISSES / (1 - self.goal.attainment), _LATENCIES_IN_A_RUN * busiest)
        )

    def _count(self, found: Estimate) -> int:
        shares = _OF_THE_BUDGET * self.goal.most_requests, _OF_THE_SPENT * self.spent
        return self._affordable(max(self._least_count(), _BURSTS_IN_A_RUN * found.burst, *shares))

    def _affordable(self, count: float) -> int:
        return round(min(count, self.goal.most_requests / 3))

    def _outwards(self) -> float:
        last = self.runs[-1]
        assert last.rate
        if self.held:  # latency rises faster than the rate does
            return last.rate * min(max(1 / math.sqrt(max(last.strain, 0.01)), 1.25), 2)
        return min(last.rate, last.served_rate) / 2 if len(self.runs) > 1 else last.rate / 1.4
