"""Servers whose queues are known: some slots, each of which serves one request at a time, in order."""

import heapq
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.trials.measurement import RequestRecord

STEP_S = 0.002  # for each output token


@dataclass(frozen=True)
class Queue:
    slots: int
    seconds: float  # that a request holds its slot, on average
    spread: float  # of the log of that time
    ttft_ms: float  # the limit on the wait for a slot

    @property
    def limits(self):
        return GoodputConfig(ttft_ms=self.ttft_ms, tpot_ms=None, latency_ms=None)

    @property
    def throughput(self):
        return self.slots / self.seconds

    def lengths(self, rng, count):
        return self.seconds * rng.lognormal(-(self.spread**2) / 2, self.spread, count)

    def starts(self, arrivals, lengths):
        free, starts = [0.0] * self.slots, []
        for arrival, length in zip(arrivals, lengths, strict=True):
            starts.append(max(arrival, free[0]))
            heapq.heapreplace(free, starts[-1] + length)
        return np.array(starts)

    def times(self, offer, arrivals, lengths):
        """When each is sent, starts and ends. It sends no more once too many have missed."""
        closed_loop = Queue(min(offer.clients, self.slots), 0, 0, 0)
        sent = np.array(arrivals) if offer.rate else closed_loop.starts([0.0] * offer.count, lengths)
        starts = self.starts(sent.tolist(), lengths)
        ends = starts + lengths
        misses = np.sort(ends[1e3 * (starts - sent) > self.ttft_ms])
        stop = misses[int(offer.most_misses)] if len(misses) > offer.most_misses else np.inf
        return [times[sent <= stop].tolist() for times in (sent, starts, ends)]

    def serve(self, offer, seed=0, attainment=0.9):
        from servetune.tuner.analysis.attainment import rate_run  # a modelled worker has no use for it

        rng = np.random.default_rng([seed, offer.draw])
        lengths = self.lengths(rng, offer.count).tolist()
        arrivals = rng.exponential(1 / (offer.rate or 1), offer.count).cumsum()
        times = zip(*self.times(offer, arrivals, lengths), strict=True)
        records = [
            RequestRecord([1], [1] * math.ceil(lengths[n] / STEP_S), *each, n) for n, each in enumerate(times)
        ]
        return rate_run(records, offer, self.limits, attainment)

    @cache  # noqa: B019
    def capacity(self, attainment=0.9, count=300_000, lengths=None):
        """By bisection on one long simulation, which shares no code with the product."""
        rng, low, high = np.random.default_rng(1), 0.05 * self.throughput, self.throughput
        held = (rng.choice(lengths, count) if lengths else self.lengths(rng, count)).tolist()
        arrivals = rng.exponential(1, count).cumsum()
        while high / low > 1.002:
            rate = (low + high) / 2
            waits = self.starts((arrivals / rate).tolist(), held) - arrivals / rate
            low, high = (rate, high) if (1e3 * waits <= self.ttft_ms).mean() >= attainment else (low, rate)
        return low


STEADY = Queue(8, 0.1, 0, 50)
LONG_TAILED = Queue(8, 0.1, 1.2, 100)
