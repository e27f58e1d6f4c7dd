import itertools
import random

import pytest

from servetune.tuner.search.sampling.importance import importance


def scored(points, effect, seed=0):
    rng = random.Random(seed)
    return points, [100 + effect(point) + rng.gauss(0, 0.2) for point in points]


def test_a_full_grid_gives_each_parameter_its_share_of_the_variance():
    grid = [{"a": a, "b": b, "c": c} for a, b, c in itertools.product((0, 1), ("x", "y"), range(3))]
    shares = importance(*scored(grid, lambda p: 20 * p["a"] + 10 * (p["b"] == "y")))
    assert shares == pytest.approx({"a": 0.8, "b": 0.2, "c": 0}, abs=0.02)


def test_the_graph_list_gets_no_credit_for_a_gain_of_the_draft_length_that_it_moved_with():
    trials = [(3, 8), (3, 8), (3, 7), (3, 5), (4, 4), (4, 4), (4, 7), (5, 4), (5, 7), (5, 4), (2, 8), (2, 5)]
    points = [{"draft_length": length, "graphs": graphs} for length, graphs in trials]
    shares = importance(*scored(points, lambda p: 5 * p["draft_length"]), ordered={"graphs"})
    assert shares["draft_length"] > 0.98


@pytest.mark.parametrize(
    "trials",
    [
        [(3, 8)] * 5 + [(5, 4)] * 5,  # they only ever changed together
        [(3, 8)] * 9 + [(5, 4)] * 9 + [(3, 7)],  # or nearly so
        [(3, 8), (4, 8), (5, 4), (3, 4), (2, 8)],  # too few
        [],
    ],
)
def test_trials_that_cannot_tell_the_parameters_apart_give_none(trials):
    points = [{"draft_length": length, "graphs": graphs} for length, graphs in trials]
    assert importance(*scored(points, lambda p: 5 * p["draft_length"]), ordered={"graphs"}) == {}


def test_noise_alone_is_rarely_shared_out():
    grid = [{"a": a, "b": b} for a, b in itertools.product(range(4), range(4))]
    assert sum(bool(importance(*scored(grid, lambda _: 0, seed))) for seed in range(200)) <= 20
