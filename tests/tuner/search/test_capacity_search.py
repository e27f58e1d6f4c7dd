"""The search for a rate, on simulated queues whose capacity a long simulation gives."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from batching_queue import BATCHING, BatchingQueue
from queues import LONG_TAILED, STEADY, Queue
from servetune.tuner.analysis.attainment import FAILED
from servetune.tuner.search.capacity.crossing import Crossing
from servetune.tuner.search.capacity.rates import Goal, RateSearch
from servetune.tuner.search.capacity.sizing import capacity_of
from servetune.tuner.traffic.offers import Offer

GOAL = Goal(attainment=0.9, width=0.1, most_requests=10_000)
QUEUES = {"steady": STEADY, "long-tailed": LONG_TAILED}


def searched(queue, seed, goal=GOAL, start=None):
    search = RateSearch(goal, partial(queue.serve, seed=seed))
    return search, search.run(start or search.first_guess(64))


@pytest.mark.thorough
@pytest.mark.parametrize("name", QUEUES)
def test_the_interval_holds_the_truth(name):
    queue, truth = QUEUES[name], QUEUES[name].capacity()
    found = [searched(queue, seed)[0].found for seed in range(200)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9
    assert np.mean([abs(each.rate / truth - 1) <= 0.1 for each in found]) >= 0.9
    assert np.median([each.width for each in found]) < {"steady": 0.1, "long-tailed": 0.165}[name]


@pytest.mark.parametrize("start", [0.5, 5000])
def test_a_far_first_rate_finds_the_same_capacity(start):
    search, _ = searched(STEADY, 0, start=start)
    assert search.found.rate == pytest.approx(STEADY.capacity(count=30_000), rel=0.1)


def test_a_hopeless_rate_is_stopped_early():
    search = RateSearch(GOAL, STEADY.serve)
    search.offer(1.5 * STEADY.throughput, 3000, 1)
    assert search.runs[0].was_stopped
    assert search.spent < 2000


@pytest.mark.parametrize("seed", range(5))
def test_a_growing_backlog_is_no_pass_though_every_request_is_good(seed):
    patient = Queue(8, 0.1, 0, ttft_ms=60_000)
    run = patient.serve(Offer(1.2 * patient.throughput, 1000, 1000), seed)
    assert (run.attainment, run.holds(0.9)) == (1, False)
    assert patient.serve(Offer(0.8 * patient.throughput, 1000, 1000), seed).holds(0.9)


def test_a_short_run_that_only_fills_the_server_holds():
    roomy = Queue(64, 0.3, 0, 50)
    assert sum(roomy.serve(Offer(126, 100, 100), seed).holds(0.9) for seed in range(40)) >= 36


def test_a_batchs_slow_swing_is_no_growth_at_a_rate_that_the_server_has_outrun():
    search = RateSearch(GOAL, BATCHING.serve)
    draws = [draw for draw in range(60) if BATCHING.serve(Offer(35, 400, 400, draw)).is_growing]
    search.offer(35, 400, draws[0])
    assert not search.held
    search.offer(1.3 * BATCHING.throughput, 2000, 0)
    assert [run.is_growing for run in search.runs] == [False, True]
    assert search.highest_held == 35


def test_a_server_that_refuses_quickly_has_not_outrun_anything():
    growing = Queue(8, 0.1, 0, ttft_ms=60_000).serve(Offer(100, 1000, 1000))
    refusing = replace(growing, rate=400, served_rate=400, causes={FAILED: 700}, is_growing=False)
    search = RateSearch(GOAL, lambda offer: growing if offer.rate == 100 else refusing)
    for rate in (100, 400):
        search.offer(rate, 1000, 1)
    assert search.runs[0].is_growing


@pytest.mark.thorough
def test_a_large_batch_that_is_still_filling_does_not_put_the_interval_below_the_truth():
    queue = BatchingQueue(tpot_ms=30, max_batch=256)
    truth = queue.capacity(count=60_000)
    assert sum(searched(queue, seed)[0].found.high < truth for seed in range(30)) <= 2


def test_beyond_the_clients_reach_the_answer_is_a_lower_bound(configs):
    search = RateSearch(GOAL, STEADY.serve)
    for draw, rate in enumerate((30, 200)):
        search.offer(rate, 200, draw)
    search.late = [replace(search.runs[-1], rate=40)] * 3
    found = capacity_of(search, configs("goodput.ttft_ms=50")[0])
    assert (found.rate, found.high, found.binding) == (30, None, None)


def test_under_loose_limits_the_capacity_is_the_throughput():
    search, _ = searched(Queue(8, 0.1, 0, ttft_ms=60_000), 0)
    assert search.found.rate == pytest.approx(80, rel=0.1)


def test_the_same_arrivals_rank_two_close_configs():
    def rate_of(queue, seed):
        return Crossing(GOAL, partial(queue.serve, seed=seed)).find(50, 1000, 1, 1.2)

    faster = Queue(8, 0.095, 0, 50)
    gains = [math.log(rate_of(faster, seed) / rate_of(STEADY, seed)) for seed in range(10)]
    assert min(gains) > 0
    assert np.mean(gains) == pytest.approx(0.06, abs=0.02)
