"""The serving settings that are searched together. It knows no knob by name."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from servetune.tuner.base.identity import identity
from servetune.tuner.base.text import as_typed
from servetune.tuner.config.space import FIRST_TRIED
from servetune.tuner.search.serving.graph_planner import GraphPlanner
from servetune.tuner.search.serving.knobs import are_numbers
from servetune.tuner.search.serving.speculation import one_change
from servetune.tuner.trials.settings import Settings

_LONGEST_WALK = 2000
_SIZE_CHANGE_SHARE = 0.6  # of a walk's steps; the others change a knob


class ServingSpace:
    def __init__(
        self,
        default: Settings,
        choices: Mapping[str, Sequence[Any]],
        graphs: GraphPlanner | None,
        seed: int,
        ranges: Collection[str] = (),
        held: Collection[str] = (),
        resolved: Callable[[Settings], Settings] = lambda settings: settings,
    ) -> None:
        """With no planner, every trial keeps the default's graph list. `ranges` names the ordered knobs.

        Those in `held` keep the default's values. `resolved` settles knobs that depend on each other.
        """
        self._held, self._resolved = {name: default[name] for name in held}, resolved
        self._default, self._choices, self._graphs, self._ranges = default, choices, graphs, ranges
        self._rng = random.Random(seed)
        # By knob, each value as the sampler has it: a place in a range, or a choice that it can store.
        self._coordinates = {
            name: dict(zip(values, self._axis(name, values), strict=True)) for name, values in choices.items()
        }
        self.axes: dict[str, Sequence[Any]] = {
            name: self._axis(name, values) for name, values in choices.items()
        }
        self.axes |= graphs.axes if graphs else {}

    def point(self, settings: Settings) -> dict[str, Any]:
        """A value that follows from another knob or a solver, and is no choice, takes the default's place."""
        knobs = {
            name: coordinates.get(settings[name], coordinates[self._default[name]])
            for name, coordinates in self._coordinates.items()
        }
        return knobs | (self._graphs.point(settings) if self._graphs else {})

    def identity(self, settings: Settings) -> str:
        return identity(settings.changes())

    def first_candidates(self, leader: Callable[[], Settings]) -> Iterator[Settings | None]:
        """What is worth trying before any sampling: the known graph lists, then one change at a time."""
        yield self._default
        if self._graphs:
            yield self._graphs.cheapest(self._default)
            yield self._settled(self._graphs.scheduled(self._default))
            yield from self._graphs.engines_lists()
        for name in (name for name in self._choices if name not in self._held):
            for value in self.first_values(name):
                changed = self._resolved(leader().with_values(one_change(name, value) | self._held))
                yield self._settled(self._graphs.cheapest(changed)) if self._graphs else changed

    def first_values(self, name: str) -> list[Any]:
        """A knob's values besides its default. Of a range, a few that span it."""
        values, default = self._choices.get(name, ()), self._default[name]
        others = [value for value in values if value != default]
        if name in self._ranges and len(others) > FIRST_TRIED:
            return [others[round(n * (len(others) - 1) / (FIRST_TRIED - 1))] for n in range(FIRST_TRIED)]
        return _nearest_first(values, default) if others else []

    def nearest(self, point: Mapping[str, Any], tried: Collection[Settings]) -> Settings | None:
        return self.nearest_wanted(point, lambda settings: settings not in tried, self._held)

    def nearest_wanted(
        self, point: Mapping[str, Any], is_wanted: Callable[[Settings], bool], pinned: Mapping[str, Any]
    ) -> Settings | None:
        """What lies at `point`, or else the first wanted settings on a random walk from it.

        The knobs in `pinned` keep those values.
        """
        free = [axis for axis, values in self.axes.items() if axis not in pinned]
        point = {**point, **{n: self._coordinates[n][value] for n, value in pinned.items() if n in self.axes}}
        settings, seen = self._at(point), set()
        for _ in range(_LONGEST_WALK if free else 1):
            if settings and settings not in seen and is_wanted(settings):
                return settings
            seen.add(settings)
            if settings and self._graphs and self._rng.random() < _SIZE_CHANGE_SHARE:
                settings = self._settled(self._graphs.with_one_size_changed(settings, self._rng))
            elif free:
                axis = self._rng.choice(free)
                point = {**point, axis: self._rng.choice(self.axes[axis])}
                settings = self._at(point)
        return None

    def _axis(self, name: str, values: Sequence[Any]) -> Sequence[Any]:
        if name in self._ranges:
            return range(1, len(values) + 1)
        return [as_typed(value) if isinstance(value, tuple | dict) else value for value in values]

    def _at(self, point: Mapping[str, Any]) -> Settings | None:
        values = {
            name: choices[self.axes[name].index(point[name])] for name, choices in self._choices.items()
        }
        settings = self._resolved(self._default.with_values(values))
        if not self._graphs:
            return settings
        is_scheduled = point.get("scheduled", False)
        return self._settled(self._graphs.planned(settings, point["graphs"], point["padding"], is_scheduled))

    def _settled(self, settings: Settings | None) -> Settings | None:
        return self._resolved(settings) if settings else None


def _nearest_first(values: Sequence[Any], default: Any) -> list[Any]:
    """The values besides the default. Sizes come by their ratio to it, and in a tie the larger first."""
    others = [value for value in values if value != default]
    if not (are_numbers(values) and min(values) > 0):
        return others
    return sorted(others, key=lambda value: (max(value / default, default / value), -value))
