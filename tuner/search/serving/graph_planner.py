"""Graph lists that suit a trial's knobs. A point of the search says only how many graphs to spend."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from servetune.runtime.scheduling.draft_schedule import DraftSchedule, decode_shapes, length_at, merged
from servetune.tuner.config.graph_lists import ENGINE_LISTS
from servetune.tuner.config.schema import Config
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.drafting import Drafting
from servetune.tuner.search.serving.graph_solver import Costs, ListLimits, cheapest_sizes
from servetune.tuner.search.serving.schedule_solver import cheapest_schedule
from servetune.tuner.search.serving.speculation import DRAFT, LENGTH, SCHEDULE
from servetune.tuner.trials.settings import Settings

# An eager step costs several replays, so a list without padding that misses more steps than this loses.
_MOST_EAGER = 0.1


class GraphPlanner:
    def __init__(
        self,
        config: Config,
        batches: BatchModel,
        costs: Mapping[int, Costs],
        drafting: Drafting | None = None,
    ) -> None:
        """`costs` is by draft length. A length that it lacks takes the default's."""
        self._config, self._batches, self.costs, self.drafting = config, batches, costs, drafting
        self.default_costs = self._under(config.draft.steps)
        search, gates = config.search, config.gates
        memory_bytes = 1e6 * (gates.max_graph_memory_mb or math.inf)
        self._limits = ListLimits(search.max_graphs, memory_bytes, gates.max_capture_s or math.inf)
        self._may_pad, self._may_be_exact = True in search.paddings, False in search.paddings
        self._avoided: frozenset[int] = frozenset()
        self._solved: dict[object, list[int] | None] = {}
        self._schedules: dict[object, tuple[list[int], DraftSchedule] | None] = {}
        self._most_graphs = min(search.max_graphs, len(self.default_costs))
        self.axes: dict[str, Sequence[Any]] = {
            "graphs": range(1, self._most_graphs + 1),
            "padding": (True, False),
            **({"scheduled": (False, True)} if drafting and self._may_pad else {}),
        }

    def avoid(self, sizes: Collection[int]) -> None:
        if sizes != self._avoided:
            self._avoided, self._solved, self._schedules = frozenset(sizes), {}, {}

    def point(self, settings: Settings) -> dict[str, Any]:
        return {
            "graphs": min(max(len(settings.batch_sizes), 1), self._most_graphs),
            "padding": settings.padding,
            **({"scheduled": self._is_solved(settings)} if "scheduled" in self.axes else {}),
        }

    def proposed(self) -> list[int]:
        return self._padded_list(self._batches.default, self._most_graphs) or []

    def engines_lists(self) -> Iterator[Settings]:
        """The default's knobs, under each engine's own rule."""
        config = self._config
        for rule in ENGINE_LISTS.values():
            sizes = rule(config.engine.max_batch, config.draft.tokens)
            if allowed := [size for size in sizes if size not in config.search.banned_sizes]:
                yield self._batches.default.with_graphs(allowed, padding=True)

    def cheapest(self, settings: Settings) -> Settings | None:
        """These knobs, with the best list that the limits allow."""
        return self.planned(settings, self._most_graphs, self._may_pad, self._is_solved(settings))

    def scheduled(self, settings: Settings, count: int | None = None) -> Settings | None:
        """These knobs, with the best schedule and its list. None if it would never draft."""
        if not (self.drafting and self._may_pad):
            return None
        batches, limits = self._batches, replace(self._limits, count=count or self._most_graphs)
        settings = settings.with_values({DRAFT: self.drafting.name})
        cover = batches.largest_batch(settings)  # other lengths give other batches
        if (key := (cover, limits)) not in self._schedules:
            costs = {length: self._paced(self.costs[length]) for length in self.drafting.yields}
            histogram = batches.histogram_for(settings)
            self._schedules[key] = cheapest_schedule(histogram, costs, self.drafting.yields, limits, cover)
        solved = self._schedules[key]
        return solved and self._with_schedule(settings.with_graphs(solved[0], padding=True), solved[1])

    def planned(
        self, settings: Settings, count: int, padding: bool, scheduled: bool = False
    ) -> Settings | None:
        """These knobs, with the best list of up to `count` graphs. None if no list keeps the limits."""
        if scheduled and self.drafting and settings.get(DRAFT, self.drafting.name) == self.drafting.name:
            return self.scheduled(settings, count)
        if self._is_solved(settings):  # for another draft
            settings = settings.with_values({SCHEDULE: None})
        if self._may_be_exact and not (self._may_pad and padding):
            sizes, eager_share = self._exact_list(settings, count)
            if sizes and (eager_share <= _MOST_EAGER or not self._may_pad):
                return settings.with_graphs(sizes, padding=False)
        padded = self._padded_list(settings, count) if self._may_pad else None
        return settings.with_graphs(padded, padding=True) if padded else None

    def with_one_size_changed(self, settings: Settings, rng: random.Random) -> Settings:
        """The solver's costs are a model, so the lists around its answer belong to the space too."""
        if self.drafting and self._is_solved(settings) and rng.random() < 0.5:
            steps = list(settings[SCHEDULE])
            place = rng.randrange(len(steps))
            steps[place] = steps[place][0], rng.choice(list(self.drafting.yields))
            return self._with_schedule(settings, merged(steps)) or settings
        costs, largest = self._usable(settings), settings.batch_sizes[-1]
        smaller = [size for size in costs if size < largest]
        if not (smaller and settings.padding):
            return settings
        sizes = sorted(set(settings.batch_sizes) ^ {rng.choice(smaller)})
        return (
            settings.with_graphs(sizes, padding=True)
            if self._limits.allow(sizes, costs) and self._graph_count(settings, sizes) <= self._limits.count
            else settings
        )

    def _is_solved(self, settings: Settings) -> bool:
        """It has a schedule that the user has not given."""
        schedule = settings.get(SCHEDULE)
        return bool(schedule) and schedule not in self._batches.values_of(SCHEDULE)

    def _with_schedule(self, settings: Settings, schedule: DraftSchedule) -> Settings | None:
        most = max(length for _, length in schedule)
        is_fixed = len(schedule) == 1 and most in self._batches.values_of(LENGTH)
        return (
            settings.with_values({LENGTH: most, SCHEDULE: None if is_fixed else schedule}) if most else None
        )

    def _steps(self, settings: Settings) -> DraftSchedule:
        return settings.get(SCHEDULE) or ((1, settings[LENGTH]),)

    def _graph_count(self, settings: Settings, sizes: Sequence[int]) -> int:
        return len(decode_shapes(self._steps(settings), sizes, True, settings["max_batch"]))

    def _under(self, schedule: DraftSchedule) -> Costs:
        usual = self.costs[self._config.draft.tokens]
        return {size: self.costs.get(length_at(schedule, size), usual)[size] for size in usual}

    def _trusted(self, costs: Costs) -> Costs:
        return {size: cost for size, cost in costs.items() if size not in self._avoided}

    def _paced(self, costs: Costs) -> Costs:
        """The host plans one step while the device runs another, so a step takes the longer of the two."""
        host_ms, trusted = self._batches.host_ms(costs), self._trusted(costs)
        return {
            size: replace(cost, step_ms=max(cost.step_ms, host_ms[size])) for size, cost in trusted.items()
        }

    def _usable(self, settings: Settings) -> Costs:
        return self._trusted(self._under(self._steps(settings)))

    def _padded_list(self, settings: Settings, count: int) -> list[int] | None:
        """A schedule that changes between two sizes takes more graphs, and so leaves room for fewer sizes."""
        cover = self._batches.batch_to_cover(settings)
        key = self._steps(settings), self._batches.largest_batch(settings), cover, count
        if key not in self._solved:
            histogram, costs = self._batches.histogram_for(settings), self._usable(settings)
            lists = (
                cheapest_sizes(histogram, costs, replace(self._limits, count=sizes), cover)
                for sizes in range(count, 0, -1)
            )
            fitting = (sizes for sizes in lists if not sizes or self._graph_count(settings, sizes) <= count)
            self._solved[key] = next(fitting, None)
        return self._solved[key]

    def _exact_list(self, settings: Settings, count: int) -> tuple[list[int], float]:
        """The largest batch and the commonest ones, and the share of steps that they miss."""
        histogram, cover = self._batches.histogram_for(settings), self._batches.batch_to_cover(settings)
        costs = self._usable(settings)
        others = sorted(costs.keys() & histogram.keys() - {cover}, key=lambda size: (-histogram[size], size))
        sizes = sorted([cover, *others[: count - 1]])
        allowed = cover in costs and self._limits.allow(sizes, costs)
        missed = sum(steps for batch, steps in histogram.items() if batch not in sizes)
        return sizes if allowed else [], missed / sum(histogram.values())
