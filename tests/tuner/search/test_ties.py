"""Which of an engine's best trials carry a change that adds nothing."""

from types import SimpleNamespace

import pytest

from servetune.tuner.search.engine.ties import simplest_first, with_idle_changes
from servetune.tuner.trials.settings import Settings, StudyKnob

KNOBS = tuple(StudyKnob(name, name, None, name, name + "{}", "restart") for name in "abc")
STOCK = Settings((), True, (None,) * 3, KNOBS, has_graphs=False)


def trial(changes):
    return STOCK.with_values({name: int(value) for name, value in changes.split()})


@pytest.mark.parametrize(
    ("scores", "idle"),
    [
        ({"a1 b1": 150, "a1": 149.5}, ["a1 b1"]),
        ({"a1 b1": 150, "a1": 149}, []),  # b is worth over half a percent
        ({"a1 b1": 101, "a1": 100.95}, ["a1 b1"]),
        ({"a1 b1": 101, "a1": 100.7}, []),  # b is a good part of a small gain
        ({"a1 b1": 150, "a2": 149.9, "c1": 149.9}, []),  # other changes, and not fewer of the same
        ({"a1 b1 c1": 150, "a1 b1": 149.4, "a1": 148.8}, ["a1 b1 c1"]),  # small losses do not add up
        ({"a1 b1": 150, "a1 c1": 149.9, "a1": 149.8}, ["a1 b1", "a1 c1"]),
        ({"a1 b1": 90, "a1": 90}, ["a1 b1"]),  # a faster baseline may break a limit
        ({}, []),
    ],
)
def test_a_trial_is_passed_over_if_fewer_of_its_changes_do_as_well(scores, idle):
    found = with_idle_changes({trial(changes): score for changes, score in scores.items()}, baseline=100)
    assert found == set(map(trial, idle))


def test_only_a_feasible_trial_takes_the_place_of_one_that_it_ties_with():
    scores = {"a1 b1": 150, "a1": 149.9, "c1": 120, "b1": 150}
    ranked = [SimpleNamespace(name=name, settings=trial(name)) for name in scores]

    def order(*infeasible):
        standings = SimpleNamespace(
            values=lambda scored: (scores[scored.name],),
            feasible=lambda scored: scored.name not in infeasible,
        )
        return [scored.name for scored in simplest_first(ranked, standings)]

    assert order("b1") == ["a1", "c1", "a1 b1", "b1"]
    assert order("a1", "b1") == ["a1 b1", "c1", "a1", "b1"]
