"""The closing contest, in simulated studies whose truth is known."""

import json

import numpy as np
import pytest
from scipy import stats

from folders import DATA
from servetune.tuner.analysis.gain import paired_gain
from servetune.tuner.jobs.job import turns
from servetune.tuner.search.serving.contest import Contest
from servetune.tuner.trials.failure import Failure

RECORDED = json.loads((DATA / "h100_noise.json").read_text())["runs"]
H100_NOISE = max(np.log(runs).std(ddof=1) for runs in RECORDED.values())
STUDIES = 200
# Each takes a generator and the noise, and gives the machine's log speed at each of a study's runs.
DRIFTS = {
    "none": lambda rng, noise: np.zeros(64),
    "warming up": lambda rng, noise: np.arange(64) * noise / 2,
    "slowing down": lambda rng, noise: -np.arange(64) * noise / 2,
    "wandering": lambda rng, noise: rng.normal(0, noise, 64).cumsum(),
    "a neighbour starts": lambda rng, noise: -10 * noise * (np.arange(64) > rng.integers(32)),
}


def simulated_study(seed, search, noise, drift, gain):
    """Trial 0 is the default, and one other is truly faster by `gain`. Returns the verdict and who won."""
    rng = np.random.default_rng(seed)
    speeds, better = iter(DRIFTS[drift](rng, noise)), rng.integers(1, search.trials)

    def measure(trial):
        return (1 + gain * (trial == better)) * np.exp(next(speeds) + rng.normal(0, noise))

    def in_turns(sides, rounds, stage):
        runs = [[] for _ in sides]
        for _, index in turns(len(sides), rounds):
            runs[index].append(measure(sides[index]))
        return runs

    searched = [measure(trial) for trial in range(search.trials)]
    ranked = sorted(range(1, search.trials), key=searched.__getitem__, reverse=True)
    contest = Contest(in_turns, float, lambda *_: True, search.finalists, search.confirm_repeats)
    verdict, duel = contest.decide(0, ranked)
    return verdict == "improved", duel.challenger == better


@pytest.mark.parametrize("defaults_for", ["cuda", "cpu"])
@pytest.mark.thorough
def test_equal_candidates_rarely_end_in_improved(defaults_for, configs):
    search = configs(device=defaults_for)[0].search
    for drift in DRIFTS:
        # Other seeds for each, or the two levels of noise would be one test twice.
        for offset, noise in ((0, H100_NOISE), (STUDIES, 0.05)):
            improved = sum(
                simulated_study(offset + seed, search, noise, drift, 0)[0] for seed in range(STUDIES)
            )
            print(f"{defaults_for}, noise {noise:.2%}, drift {drift}: {improved} of {STUDIES} improved")
            assert improved <= 0.05 * STUDIES


@pytest.mark.parametrize("drift", DRIFTS)
def test_a_true_gain_of_5_percent_is_found(drift, configs):
    search = configs(device="cuda")[0].search
    found = sum(all(simulated_study(seed, search, H100_NOISE, drift, 0.05)) for seed in range(STUDIES))
    print(f"noise {H100_NOISE:.2%}, drift {drift}: found in {found} of {STUDIES}")
    # That one drift is a jump larger than the gain, which hides it in some studies.
    assert found >= (0.8 if drift == "a neighbour starts" else 0.9) * STUDIES


def test_the_gain_is_scipys_paired_interval():
    before, after = np.random.default_rng(0).lognormal(5, 0.05, (2, 6))
    gain, interval = paired_gain(before, after), stats.ttest_rel(np.log(after), np.log(before))
    assert np.log1p([gain.low, gain.high]) == pytest.approx(interval.confidence_interval())


@pytest.mark.parametrize(
    ("breaks_a_limit", "faults", "verdict", "challenger"),
    [
        ([], [], "improved", "fast"),
        (["fast"], [], "keep_default", "fast"),
        ([], ["fast"], "keep_default", "slow"),
        (["default", "fast"], [], "improved", "slow"),
        (["default", "fast", "slow"], [], "infeasible", "slow"),
    ],
)
def test_limits_are_held_to_the_fresh_runs_and_come_before_speed(breaks_a_limit, faults, verdict, challenger):
    speeds = {"default": [10, 10.1, 9.9], "fast": [12, 12, 12], "slow": [8, 8, 8]}

    def in_turns(sides, rounds, stage):
        return [Failure("it died") if side in faults else speeds[side] for side in sides]

    contest = Contest(in_turns, float, lambda side, runs: not (runs and side in breaks_a_limit), 1, 3)
    decided, duel = contest.decide("default", ["fast", "slow"])
    assert (decided, duel.challenger) == (verdict, challenger)
