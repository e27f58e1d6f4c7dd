"""A simulated server with continuous batching. Its steps slow as its batch grows, so the batch swings."""

import heapq
from dataclasses import dataclass
from functools import cache

import numpy as np

from servetune.tuner.analysis.attainment import rate_run
from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.trials.measurement import RequestRecord


@dataclass(frozen=True)
class BatchingQueue:
    """The times are about those of an 8B model in FP8 on an H100."""

    ttft_ms: float = 400
    tpot_ms: float = 15
    max_batch: int = 64
    chunk: int = 2048
    step_s: float = 3.5e-3
    row_s: float = 3e-5
    prompt_token_s: float = 2.2e-5

    @property
    def throughput(self):
        return 1 / (640 * self.prompt_token_s + 80 * (self.row_s + self.step_s / self.max_batch))

    def lengths(self, rng, count):
        return rng.integers(256, 1025, count).tolist(), rng.integers(32, 129, count).tolist()

    def times(self, arrivals, prompts, outputs):
        """Each request's first token and its last."""
        count = len(prompts)
        first, last = np.zeros(count), np.zeros(count)
        running, now, step, admitted = [], 0.0, 0, 0  # `running` is a heap of last steps
        while admitted < count or running:
            now = now if running else max(now, arrivals[admitted])
            before, tokens = admitted, 0
            while admitted < count and arrivals[admitted] <= now and len(running) < self.max_batch:
                if tokens + prompts[admitted] > self.chunk:
                    break
                heapq.heappush(running, (step + outputs[admitted], admitted))
                tokens, admitted = tokens + prompts[admitted], admitted + 1
            now, step = now + self.step_s + self.row_s * len(running) + self.prompt_token_s * tokens, step + 1
            if tokens:
                first[before:admitted] = now
            while running and running[0][0] == step:
                last[heapq.heappop(running)[1]] = now
        return first, last

    def misses(self, arrivals, first, last, outputs):
        tpot = (last - first) / (np.array(outputs) - 1)
        return (1e3 * (first - arrivals) > self.ttft_ms) | (1e3 * tpot > self.tpot_ms)

    def serve(self, offer, seed=0):
        """With no rate all requests come at once, which keeps the batch full."""
        rng = np.random.default_rng([seed, offer.draw])
        prompts, outputs = self.lengths(rng, offer.count)
        sent = rng.exponential(1 / offer.rate if offer.rate else 0, offer.count).cumsum()
        first, last = self.times(sent.tolist(), prompts, outputs)
        missed = np.sort(last[self.misses(sent, first, last, outputs)])
        if len(missed) > offer.most_misses:
            sent = sent[sent <= missed[int(offer.most_misses)]]
            first, last = self.times(sent.tolist(), prompts[: len(sent)], outputs)
        times = zip(sent.tolist(), first.tolist(), last.tolist(), strict=True)
        records = [
            RequestRecord([1] * prompts[n], [1] * outputs[n], *each, n) for n, each in enumerate(times)
        ]
        limits = GoodputConfig(ttft_ms=self.ttft_ms, tpot_ms=self.tpot_ms, latency_ms=None)
        return rate_run(records, offer, limits, 0.9)

    @cache  # noqa: B019
    def capacity(self, count=300_000):
        """By bisection on one long simulation, which shares no code with the product."""
        rng, low, high = np.random.default_rng(1), 0.3 * self.throughput, self.throughput
        (prompts, outputs), arrivals = self.lengths(rng, count), rng.exponential(1, count).cumsum()
        while high / low > 1.002:
            rate = (low + high) / 2
            first, last = self.times((arrivals / rate).tolist(), prompts, outputs)
            holds = self.misses(arrivals / rate, first, last, outputs).mean() <= 0.1
            low, high = (rate, high) if holds else (low, rate)
        return low


BATCHING = BatchingQueue()
