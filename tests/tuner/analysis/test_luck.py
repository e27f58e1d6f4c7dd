"""The correction of a run at one rate for the luck of its traffic."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy.special import logit

from batching_queue import BATCHING
from queues import LONG_TAILED, STEADY
from servetune.tuner.analysis.attainment import RateRun, rate_run
from servetune.tuner.analysis.luck import Luck, luck_of
from servetune.tuner.traffic.offers import Offer
from servetune.tuner.trials.measurement import RequestRecord


def runs_at(queue, rate, count=24):
    return [queue.serve(Offer(rate, 1000, 1000, draw)) for draw in range(count)]


def corrections(runs):
    return np.array(list(luck_of(runs, np.ones(len(runs)), 1).log_odds.values()))


@pytest.mark.parametrize(
    ("queue", "rate"),
    [(STEADY, 64), (LONG_TAILED, 62), (BATCHING, 40)],
    ids=["steady", "long-tailed", "batching"],
)
def test_luck_explains_most_of_what_runs_at_one_rate_differ_by(queue, rate):
    runs = runs_at(queue, rate)
    seen = logit([max(run.miss_share, 0.005) for run in runs])
    assert np.var(seen - corrections(runs)) < 0.5 * np.var(seen)


def test_misses_that_do_not_follow_the_traffic_get_no_correction():
    runs, rng = runs_at(STEADY, 64), np.random.default_rng(0)
    at_random = [replace(run, missed=tuple(np.flatnonzero(rng.random(run.counted) < 0.1))) for run in runs]
    assert abs(corrections(at_random)).max() < 0.1 < corrections(runs).std()


def test_too_few_misses_teach_nothing():
    assert luck_of(runs_at(STEADY, 30, count=4), np.ones(4), 1) == Luck()


@pytest.mark.parametrize("change", [{"failure": "HTTP 429", "output_token_ids": []}, {"conversation": 0}])
def test_a_run_with_a_failure_or_a_second_turn_is_not_corrected(change):
    records = [RequestRecord([1], [1, 1], n, n + 0.01, n + 0.5, n) for n in range(20)]
    plain, changed = (
        rate_run(each, Offer(1, 20, 20), STEADY.limits, 0.9)
        for each in (records, [*records[:-1], replace(records[-1], **change)])
    )
    assert (plain.traffic.lengths[0], changed.traffic) == ((1, 2), None)
    assert list(luck_of([changed, *runs_at(STEADY, 64, 4)], np.ones(5), 1).log_odds) == [1, 2, 3, 4]


def test_a_run_is_stored_with_its_traffic_and_opens_without():
    run, stored = STEADY.serve(Offer(64, 50, 50)), TypeAdapter(RateRun)
    assert stored.validate_json(stored.dump_json(run)) == run
    assert stored.validate_json(stored.dump_json(run, exclude={"traffic"})) == replace(run, traffic=None)
