"""Graph lists that suit a trial's knobs. A point of the search says only how many graphs to spend."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from servetune.tuner.config.graph_lists import ENGINE_LISTS
from servetune.tuner.config.schema import Config
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.graph_solver import Costs, ListLimits, cheapest_sizes
from servetune.tuner.trials.settings import Settings

# An eager step costs several replays, so a list without padding that misses more steps than this loses.
_MOST_EAGER = 0.1


class GraphPlanner:
    def __init__(self, config: Config, batches: BatchModel, costs: Mapping[int, Costs]) -> None:
        """`costs` is by draft length. A length that it lacks takes the default's."""
        self._config, self._batches, self._costs = config, batches, costs
        self.default_costs = costs[config.draft.tokens]
        search, gates = config.search, config.gates
        memory_bytes = 1e6 * (gates.max_graph_memory_mb or math.inf)
        self._limits = ListLimits(search.max_graphs, memory_bytes, gates.max_capture_s or math.inf)
        self._may_pad, self._may_be_exact = True in search.paddings, False in search.paddings
        self._avoided: frozenset[int] = frozenset()
        self._solved: dict[object, list[int] | None] = {}
        self._most_graphs = min(search.max_graphs, len(self.default_costs))
        self.axes: dict[str, Sequence[Any]] = {
            "graphs": range(1, self._most_graphs + 1),
            "padding": (True, False),
        }

    def avoid(self, sizes: Collection[int]) -> None:
        if sizes != self._avoided:
            self._avoided, self._solved = frozenset(sizes), {}

    def point(self, settings: Settings) -> dict[str, Any]:
        return {
            "graphs": min(max(len(settings.batch_sizes), 1), self._most_graphs),
            "padding": settings.padding,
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
        return self.planned(settings, self._most_graphs, self._may_pad)

    def planned(self, settings: Settings, count: int, padding: bool) -> Settings | None:
        """These knobs, with the best list of up to `count` sizes. None if no list keeps the limits."""
        if self._may_be_exact and not (self._may_pad and padding):
            sizes, eager_share = self._exact_list(settings, count)
            if sizes and (eager_share <= _MOST_EAGER or not self._may_pad):
                return settings.with_graphs(sizes, padding=False)
        padded = self._padded_list(settings, count) if self._may_pad else None
        return settings.with_graphs(padded, padding=True) if padded else None

    def with_one_size_changed(self, settings: Settings, rng: random.Random) -> Settings:
        """The solver's costs are a model, so the lists around its answer belong to the space too."""
        costs, largest = self._usable(settings), settings.batch_sizes[-1]
        smaller = [size for size in costs if size < largest]
        if not (smaller and settings.padding):
            return settings
        sizes = sorted(set(settings.batch_sizes) ^ {rng.choice(smaller)})
        return settings.with_graphs(sizes, padding=True) if self._limits.allow(sizes, costs) else settings

    def _usable(self, settings: Settings) -> Costs:
        costs = self._costs.get(settings["draft_length"], self.default_costs)
        return {size: cost for size, cost in costs.items() if size not in self._avoided}

    def _padded_list(self, settings: Settings, count: int) -> list[int] | None:
        cover = self._batches.batch_to_cover(settings)
        key = settings["draft_length"], self._batches.largest_batch(settings), cover, count
        if key not in self._solved:
            histogram, limits = self._batches.histogram_for(settings), replace(self._limits, count=count)
            self._solved[key] = cheapest_sizes(histogram, self._usable(settings), limits, cover)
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
