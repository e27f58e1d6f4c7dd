"""The eval's interval, its floor and its paired test."""

import numpy as np
import pytest
from scipy import stats

from servetune.tuner.analysis.accuracy import wilson_interval
from servetune.tuner.analysis.eval_size import small_eval_warnings
from servetune.tuner.analysis.gates import _eval_test
from servetune.tuner.trials.findings import Gate


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (5, 5), (17, 40), (1, 3000)])
def test_the_interval_is_scipys(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson_interval(right / rows, rows) == pytest.approx(tuple(expected), abs=1e-6)


def pairs(both, lost, gained, neither=10):
    return (
        [(True, True)] * both + [(False, True)] * lost + [(True, False)] * gained + [(False, False)] * neither
    )


def test_the_paired_test_is_mcnemars_beyond_the_tolerance():
    for lost, gained in np.random.default_rng(0).integers(1, 30, (200, 2)).tolist():
        is_a_drop = stats.binomtest(gained, gained + lost, alternative="less").pvalue < 0.01
        assert _eval_test(pairs(100, lost, gained), 0, 0.01).passed != is_a_drop
    assert not _eval_test(pairs(4000, 30, 0), 0.005, 0.01).passed
    assert _eval_test(pairs(4000, 30, 0), 0.01, 0.01).passed


@pytest.mark.parametrize(("both", "is_too_small"), [(40, True), (599, True), (600, False)])
def test_a_file_that_could_hide_the_tolerated_drop_is_named(both, is_too_small):
    gate = _eval_test(pairs(both, 0, 0), 0.01, 0.01)
    warnings = list(small_eval_warnings([gate], both + 10, 0.01))
    assert (gate.passed, gate.conclusive, bool(warnings)) == (True, not is_too_small, is_too_small)
    hidden = round((gate.reference - gate.limit) * (both + 10))
    assert _eval_test(pairs(both - hidden, hidden, 0), 0.01, 0.01).passed
    assert not _eval_test(pairs(both - hidden - 1, hidden + 1, 0), 0.01, 0.01).passed


def test_a_floor_inside_the_interval_says_how_many_rows_would_tell():
    gate = Gate("min_eval_accuracy", True, 0.85, 0.8)
    (warning,) = small_eval_warnings([gate], 100, 0.01)
    assert "about 246 rows" in warning.text
    assert not list(small_eval_warnings([gate], 246, 0.01))
