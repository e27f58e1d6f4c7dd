"""Steps and drifts in seeded series of runs."""

from datetime import datetime

import numpy as np
import pytest

from servetune.tuner.analysis.shifts import fit
from servetune.tuner.analysis.trend import trend_of
from servetune.tuner.trials.results.trend import SeriesRun

RUN = SeriesRun(label=None, finished_at=datetime(2027, 1, 1), folder="", mlflow_run_id=None, failed_gates=[])
DETAILS = {"command": "measure", "config": {}, "environment": {"device": "", "versions": {}}}
METRICS = ("output_tok_s", "ttft_ms_p50", "tpot_ms_p50", "ttft_ms_p99", "tpot_ms_p99", "acceptance_length")
SEEDS, NOISES = range(200), [0.006, 0.01, 0.02]


def changes(levels, noise, seed, metrics=METRICS[:1]):
    """The first metric follows `levels`. Any others are steady, with noise of their own."""
    values = np.exp(np.random.default_rng(seed).normal(0, noise, (len(levels), len(metrics))))
    values[:, 0] *= levels
    rows = [dict(zip(metrics, row, strict=True)) for row in values.tolist()]
    return trend_of("s", [RUN] * len(rows), rows, lambda _: DETAILS).changes


@pytest.mark.thorough
@pytest.mark.parametrize("noise", NOISES)
def test_a_step_of_5_percent_is_placed_within_one_run(noise):
    def is_found(seed):
        at = 10 + seed % 40
        found = changes(np.where(np.arange(60) < at, 1, 0.95), noise, seed)
        return any(each.kind == "step" and abs(each.run - at) <= 1 and each.is_worse for each in found)

    print(f"step at {noise}: {(share := np.mean([*map(is_found, SEEDS)])):.1%}")
    assert share >= (0.99 if noise <= 0.01 else 0.85)


@pytest.mark.thorough
@pytest.mark.parametrize("noise", NOISES)
def test_a_drift_of_a_fifth_of_a_percent_is_found(noise):
    found = [changes(0.998 ** np.arange(60), noise, seed) for seed in SEEDS]
    drifts = [next((each for each in series if each.kind == "drift"), None) for series in found]
    print(f"drift at {noise}: {(share := np.mean([*map(bool, drifts)])):.1%}")
    assert share >= 0.95
    assert np.mean([each.size.low < 0.998**59 - 1 < each.size.high for each in drifts if each]) >= 0.88


@pytest.mark.thorough
@pytest.mark.parametrize(("runs", "metrics"), [(60, 1), (60, 6), (6, 1), (15, 6), (1000, 1)])
def test_a_steady_series_seldom_raises_an_alarm(runs, metrics):
    alarms = np.mean([bool(changes(np.ones(runs), 0.02, seed, METRICS[:metrics])) for seed in SEEDS])
    print(f"false alarms in {runs=} of {metrics=}: {alarms:.1%}")
    assert alarms <= 0.05


def shifts(levels, noise=0.005):
    values = np.multiply(levels, np.exp(np.random.default_rng(0).normal(0, noise, len(levels))))
    return [(shift.kind, shift.first) for shift in fit(values.tolist(), 0.01).shifts]


def test_a_short_dip_in_a_long_series_has_both_its_steps():
    assert shifts([1] * 3000 + [0.95] * 6 + [1] * 1994) == [("step", 3000), ("step", 3006)]


def test_one_bad_run_is_an_outlier_and_two_are_a_step():
    assert shifts([1] * 10 + [0.5] + [1] * 10) == [("outlier", 10)]
    assert shifts([1] * 10 + [0.9]) == [("outlier", 10)]
    assert shifts([1] * 10 + [0.9] * 2) == [("step", 10)]


def test_a_metric_without_noise_or_with_zeros_has_its_step():
    assert shifts([3] * 8, noise=0) == []
    assert shifts([3] * 4 + [0] * 4, noise=0) == [("step", 4)]


def test_a_drift_that_begins_late_is_no_step():
    ((kind, first),) = shifts([1] * 100 + [0.998**n for n in range(60)])
    assert (kind, first) == ("drift", pytest.approx(100, abs=8))
