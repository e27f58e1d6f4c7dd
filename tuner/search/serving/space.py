"""The serving knobs that are searched together: graph list, padding, draft length, batch, chunk, clients."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from servetune.tuner.config.graph_lists import ENGINE_LISTS, candidate_sizes, sizes_above
from servetune.tuner.config.schema import MAX_BATCH, Config, GraphsConfig
from servetune.tuner.search.serving.graph_solver import Costs, ListLimits, cheapest_sizes
from servetune.tuner.trials.trial import Measurement

# An eager step costs several replays, so a list without padding that misses more steps than this loses.
_MOST_EAGER = 0.1
_LONGEST_WALK = 2000


@dataclass(frozen=True)
class Knobs:
    batch_sizes: tuple[int, ...]
    padding: bool
    draft_length: int  # 0 without a draft
    max_batch: int
    prefill_chunk: int
    concurrency: int

    @classmethod
    def of(cls, config: Config) -> "Knobs":
        prefilling = config.engine if config.arm.name == "aggregated" else config.context
        return cls(
            *(config.graphs.batch_sizes, config.graphs.padding, config.draft.tokens),
            *(config.engine.max_batch, prefilling.prefill_chunk, config.workload.concurrency),
        )

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> "Knobs":
        """From what `settings` gave."""
        graphs, others = settings["graphs"], (settings[field.name] for field in fields(cls)[2:])
        return cls(tuple(graphs["batch_sizes"]), graphs["padding"], *others)

    def settings(self) -> dict[str, Any]:
        """As a result holds them."""
        values = asdict(self)
        return {"graphs": {name: values.pop(name) for name in ("batch_sizes", "padding")}, **values}

    def applied_to(self, config: Config) -> Config:
        prefilling = "engine" if config.arm.name == "aggregated" else "context"
        return config.changed(
            {
                "graphs.batch_sizes": self.batch_sizes,
                "graphs.padding": self.padding,
                "draft.length": self.draft_length or config.draft.length,
                "engine.max_batch": self.max_batch,
                f"{prefilling}.prefill_chunk": self.prefill_chunk,
                "workload.concurrency": self.concurrency,
            }
        )

    def __str__(self) -> str:
        graphs = GraphsConfig(batch_sizes=self.batch_sizes, padding=self.padding)
        drafts = f", draft length {self.draft_length}" * bool(self.draft_length)
        limits = f"batch {self.max_batch}, chunk {self.prefill_chunk}"
        return f"{graphs}{drafts}, {limits}, {self.concurrency} clients"


class Traffic:
    """The knobs' values, and the decode batches that they would give, modelled from the default's run."""

    def __init__(self, config: Config, baseline: Measurement) -> None:
        self._config, search = config, config.search
        self.default = default = Knobs.of(config)
        self.histogram = baseline.steps.decode_by_batch if baseline.steps else {}
        prompt_lengths = sorted(len(request.prompt_token_ids) for request in baseline.requests)
        in_flight = sum(prompt_lengths[-default.concurrency :])
        # Chunks that hold every prompt at once all run alike.
        chunks = {
            min(chunk, in_flight): chunk for chunk in (*search.prefill_chunks[::-1], default.prefill_chunk)
        }
        # A reference speaks for its own draft length only, so it pins the length.
        lengths = search.draft_lengths if default.draft_length and not config.gates.reference else ()
        # A higher limit changes nothing unless batches reach this one.
        held_back = max(self.histogram, default=0) == default.max_batch
        batches = (batch for batch in search.max_batches if held_back or batch < default.max_batch)
        self.choices = {
            "concurrency": sorted({default.concurrency, *search.concurrencies}),
            "draft_length": sorted({default.draft_length, *lengths}),
            "prefill_chunk": sorted(chunks.values()),
            "max_batch": sorted({default.max_batch, *batches}),
        }
        if config.backend.url:
            self.choices = {"concurrency": self.choices["concurrency"]}

    def reach(self, knobs: Knobs) -> int:
        """The largest batch that can form."""
        return min(knobs.max_batch, knobs.concurrency, self._config.workload.requests)

    def cover(self, knobs: Knobs) -> int:
        """The batch that a list must hold. Only a closed loop on the default's knobs repeats its batches."""
        repeats = replace(knobs, batch_sizes=self.default.batch_sizes, padding=self.default.padding)
        known = repeats == self.default and self._config.workload.is_closed_loop
        return max(self.histogram) if known else self.reach(knobs)

    def histogram_for(self, knobs: Knobs) -> dict[int, int]:
        """Batches grow with the limit only if they had reached it."""
        reach, before = self.reach(knobs), self.reach(self.default)
        growth = max(reach / before, 1) if max(self.histogram) == before else 1
        steps: Counter[int] = Counter()
        for batch, count in self.histogram.items():
            steps[min(math.ceil(batch * growth), reach)] += count
        return steps

    def variants(self) -> list[Knobs]:
        """One for each largest batch and draft length."""
        by_reach = {
            self.reach(knobs): knobs
            for max_batch in self.choices["max_batch"]
            for concurrency in self.choices["concurrency"]
            for knobs in [replace(self.default, max_batch=max_batch, concurrency=concurrency)]
        }
        return [replace(k, draft_length=n) for k in by_reach.values() for n in self.choices["draft_length"]]

    def candidates(self) -> list[int]:
        """Padding beyond the largest batch is never faster, but it is a way around a size that is bad."""
        reaches, banned = {self.reach(knobs) for knobs in self.variants()}, self._config.search.banned_sizes
        largest = max(reaches)
        spare = sizes_above(largest, 2 if self.default.draft_length else 0)
        unbanned_cover = [size for size in range(largest, MAX_BATCH + 1) if size not in banned][:1]
        unmet = (size for size in candidate_sizes(largest) if size > max(self.histogram))
        sizes = {*candidate_sizes(max(self.histogram)), *unmet, *reaches, *spare, *unbanned_cover}
        return sorted(sizes - set(banned))


class ServingSpace:
    """A point names how many graphs to spend, and the solver chooses their sizes to suit the other knobs."""

    def __init__(self, config: Config, traffic: Traffic, costs: Mapping[int, Costs]) -> None:
        """`costs` is by draft length. A length that it lacks takes the default's."""
        self._traffic, self._costs, self._default = traffic, costs, traffic.default
        search, gates = config.search, config.gates
        memory_bytes = 1e6 * (gates.max_graph_memory_mb or math.inf)
        self._limits = ListLimits(search.max_graphs, memory_bytes, gates.max_capture_s or math.inf)
        self._paddings, self._banned = sorted(set(search.paddings), reverse=True), search.banned_sizes
        self._avoided: frozenset[int] = frozenset()
        self._solved: dict[object, list[int] | None] = {}
        self._rng = random.Random(config.seed)
        self._most_graphs = min(search.max_graphs, len(costs[self._default.draft_length]))
        self.axes: dict[str, Sequence[Any]] = {
            **traffic.choices,
            "graphs": range(1, self._most_graphs + 1),
            "padding": (True, False),
        }

    def avoid(self, sizes: Collection[int]) -> None:
        if sizes != self._avoided:
            self._avoided, self._solved = frozenset(sizes), {}

    def point(self, knobs: Knobs) -> dict[str, Any]:
        graphs = min(max(len(knobs.batch_sizes), 1), self._most_graphs)
        return {axis: graphs if axis == "graphs" else getattr(knobs, axis) for axis in self.axes}

    def cheapest(self, knobs: Knobs) -> Knobs | None:
        """These knobs, with the best list that the limits allow."""
        return self._at(self.point(knobs) | {"graphs": self._most_graphs, "padding": self._paddings[0]})

    def proposed(self) -> list[int]:
        return self._padded_list(self._default, self._most_graphs) or []

    def openings(self, leader: Callable[[], Knobs]) -> Iterator[Knobs | None]:
        """What is worth trying before any sampling: the known lists, then one change at a time."""
        default = self._default
        yield default
        yield self.cheapest(default)
        for rule in ENGINE_LISTS.values():
            sizes = tuple(s for s in rule(default.max_batch, default.draft_length) if s not in self._banned)
            yield replace(default, batch_sizes=sizes, padding=True) if sizes else None
        for axis, values in self._traffic.choices.items():
            given = getattr(default, axis)
            for value in sorted(set(values) - {given}, key=lambda v: abs(math.log(v / (given + 0.1)))):
                change: dict[str, Any] = {axis: value}
                yield self.cheapest(replace(leader(), **change))

    def nearest(self, point: Mapping[str, Any], tried: Collection[Knobs]) -> Knobs | None:
        """What lies at `point`. If that was tried, the first untried knobs on a random walk from it."""
        knobs = self._at(point)
        for _ in range(_LONGEST_WALK):
            if knobs and knobs not in tried:
                return knobs
            if knobs and self._rng.random() < 0.6:
                knobs = self._with_one_size_changed(knobs)
            else:
                axis = self._rng.choice(list(self.axes))
                point = {**point, axis: self._rng.choice(self.axes[axis])}
                knobs = self._at(point)
        return None

    def _at(self, point: Mapping[str, Any]) -> Knobs | None:
        knobs = replace(self._default, **{axis: point[axis] for axis in self._traffic.choices})
        may_pad = self._paddings[0]
        if not (may_pad and point["padding"]) and False in self._paddings:
            sizes, eager_share = self._exact_list(knobs, point["graphs"])
            if sizes and (eager_share <= _MOST_EAGER or not may_pad):
                return replace(knobs, batch_sizes=tuple(sizes), padding=False)
        padded = self._padded_list(knobs, point["graphs"]) if may_pad else None
        return replace(knobs, batch_sizes=tuple(padded), padding=True) if padded else None

    def _usable(self, knobs: Knobs) -> Costs:
        costs = self._costs.get(knobs.draft_length, self._costs[self._default.draft_length])
        return {size: cost for size, cost in costs.items() if size not in self._avoided}

    def _padded_list(self, knobs: Knobs, count: int) -> list[int] | None:
        cover = self._traffic.cover(knobs)
        key = knobs.draft_length, self._traffic.reach(knobs), cover, count
        if key not in self._solved:
            histogram, limits = self._traffic.histogram_for(knobs), replace(self._limits, count=count)
            self._solved[key] = cheapest_sizes(histogram, self._usable(knobs), limits, cover)
        return self._solved[key]

    def _exact_list(self, knobs: Knobs, count: int) -> tuple[list[int], float]:
        """The largest batch and the commonest ones, and the share of steps that they miss."""
        histogram, costs, cover = (
            self._traffic.histogram_for(knobs),
            self._usable(knobs),
            self._traffic.cover(knobs),
        )
        others = sorted(costs.keys() & histogram.keys() - {cover}, key=lambda size: (-histogram[size], size))
        sizes = sorted([cover, *others[: count - 1]])
        allowed = cover in costs and self._limits.allow(sizes, costs)
        missed = sum(steps for batch, steps in histogram.items() if batch not in sizes)
        return sizes if allowed else [], missed / sum(histogram.values())

    def _with_one_size_changed(self, knobs: Knobs) -> Knobs:
        """The solver's costs are a model, so the lists around its answer belong to the space too."""
        costs, largest = self._usable(knobs), knobs.batch_sizes[-1]
        smaller = [size for size in costs if size < largest]
        if not (smaller and knobs.padding):
            return knobs
        sizes = tuple(sorted(set(knobs.batch_sizes) ^ {self._rng.choice(smaller)}))
        return replace(knobs, batch_sizes=sizes) if self._limits.allow(sizes, costs) else knobs
