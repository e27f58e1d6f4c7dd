"""The serving settings that are searched together. It knows no knob by name."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from servetune.tuner.base.identity import identity
from servetune.tuner.search.serving.graph_planner import GraphPlanner
from servetune.tuner.search.serving.knobs import are_numbers
from servetune.tuner.trials.settings import Settings

_LONGEST_WALK = 2000
_SIZE_CHANGE_SHARE = 0.6  # of a walk's steps; the others change a knob


class ServingSpace:
    def __init__(
        self, default: Settings, choices: Mapping[str, Sequence[Any]], graphs: GraphPlanner | None, seed: int
    ) -> None:
        """With no planner, every trial keeps the default's graph list."""
        self._default, self._choices, self._graphs = default, choices, graphs
        self._rng = random.Random(seed)
        self.axes: dict[str, Sequence[Any]] = {**choices, **(graphs.axes if graphs else {})}

    def point(self, settings: Settings) -> dict[str, Any]:
        knobs = {name: settings[name] for name in self._choices}
        return knobs | (self._graphs.point(settings) if self._graphs else {})

    def identity(self, settings: Settings) -> str:
        return identity(settings.changes())

    def first_candidates(self, leader: Callable[[], Settings]) -> Iterator[Settings | None]:
        """What is worth trying before any sampling: the known graph lists, then one change at a time."""
        yield self._default
        if self._graphs:
            yield self._graphs.cheapest(self._default)
            yield from self._graphs.engines_lists()
        for name, values in self._choices.items():
            for value in _nearest_first(values, self._default[name]):
                changed = leader().with_values({name: value})
                yield self._graphs.cheapest(changed) if self._graphs else changed

    def nearest(self, point: Mapping[str, Any], tried: Collection[Settings]) -> Settings | None:
        """What lies at `point`. If that was tried, the first untried settings on a random walk from it."""
        settings = self._at(point)
        for _ in range(_LONGEST_WALK if self.axes else 1):
            if settings and settings not in tried:
                return settings
            if settings and self._graphs and self._rng.random() < _SIZE_CHANGE_SHARE:
                settings = self._graphs.with_one_size_changed(settings, self._rng)
            elif self.axes:
                axis = self._rng.choice(list(self.axes))
                point = {**point, axis: self._rng.choice(self.axes[axis])}
                settings = self._at(point)
        return None

    def _at(self, point: Mapping[str, Any]) -> Settings | None:
        settings = self._default.with_values(point)
        return self._graphs.planned(settings, point["graphs"], point["padding"]) if self._graphs else settings


def _nearest_first(values: Sequence[Any], default: Any) -> list[Any]:
    """The values besides the default. Sizes come by their ratio to it, and in a tie the larger first."""
    others = [value for value in values if value != default]
    if not (are_numbers(values) and min(values) > 0):
        return others
    return sorted(others, key=lambda value: (max(value / default, default / value), -value))
