"""The decode batches that other settings would give, modelled from the default config's run.

It serves the graph solver, which alone knows knobs by their names.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # its `stats` takes seconds, and so loads only when it is used

from servetune.tuner.config.graph_lists import candidate_sizes, sizes_above
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import MAX_BATCH
from servetune.tuner.trials.measurement import Steps
from servetune.tuner.trials.settings import Settings


class BatchModel:
    def __init__(
        self, config: Config, default: Settings, choices: Mapping[str, Sequence[Any]], steps: Steps | None
    ) -> None:
        self._config, self.default, self._choices = config, default, choices
        self.histogram = steps.decode_by_batch if steps else {}
        self._replayed_sizes = list(steps.replays_by_size) if steps else []
        self._host_ms = steps.host_ms_by_batch if steps else {}

    def host_ms(self, sizes: Iterable[int]) -> dict[int, float]:
        """The host's work for a step. It grows no further than the largest batch seen."""
        (fixed, per_row), largest = self._host_line, max(self._host_ms, default=0)
        return {size: fixed + per_row * min(size, largest) for size in sizes}

    @cached_property
    def _host_line(self) -> tuple[float, float]:
        """Milliseconds for a step and for each row. Medians pass over the host's stalls."""
        batches, times = np.array(list(self._host_ms)), np.array(list(self._host_ms.values()))
        if len(batches) < 2:
            return float(times.sum()), 0.0
        per_row = max(scipy.stats.siegelslopes(times, batches).slope, 0)
        return float(np.median(times - per_row * batches)), float(per_row)

    def values_of(self, name: str) -> Sequence[Any]:
        return self._choices.get(name, [self.default[name]])

    def draft_lengths(self) -> list[int]:
        schedules = filter(None, self._choices.get("draft_schedule", ()))
        return sorted({*self.values_of("draft_length"), *(n for each in schedules for _, n in each)})

    def largest_batch(self, settings: Settings) -> int:
        config = self._config
        clients = min(settings["concurrency"], config.workload.requests)
        return int(min(settings["max_batch"], config.most_in_flight if config.seeks_capacity else clients))

    def batch_to_cover(self, settings: Settings) -> int:
        """What a list must hold. Only a closed loop on the default's knobs repeats its batches."""
        is_closed_loop = self._config.workload.is_closed_loop and not self._config.seeks_capacity
        is_known = settings.values == self.default.values and is_closed_loop
        return max(self.histogram) if is_known else self.largest_batch(settings)

    def histogram_for(self, settings: Settings) -> dict[int, int]:
        """Batches grow with the limit only if they had reached it."""
        largest, before = self.largest_batch(settings), self.largest_batch(self.default)
        growth = max(largest / before, 1) if max(self.histogram) == before else 1
        steps: Counter[int] = Counter()
        for batch, count in self.histogram.items():
            steps[min(math.ceil(batch * growth), largest)] += count
        return steps

    def variants(self) -> list[Settings]:
        """One for each largest batch and draft length."""
        limits = (
            self.default.with_values({"max_batch": max_batch, "concurrency": clients})
            for max_batch in self.values_of("max_batch")
            for clients in self.values_of("concurrency")
        )
        by_largest = {self.largest_batch(settings): settings for settings in limits}
        return [
            settings.with_values({"draft_length": length})
            for settings in by_largest.values()
            for length in self.draft_lengths()
        ]

    def steps_by_size_and_length(self) -> Counter[tuple[int, int]]:
        """A list may hold any size in reach, and the default one may pad past it: those have 0 steps."""
        steps: Counter[tuple[int, int]] = Counter()
        for settings in self.variants():
            histogram = self.histogram_for(settings)
            for size in {*range(1, self.largest_batch(settings) + 1), *self._replayed_sizes}:
                steps[size, settings["draft_length"]] += histogram.get(size, 0)
        return steps

    def candidate_sizes(self) -> list[int]:
        """Padding beyond the largest batch is never faster, but it is a way around a size that is bad."""
        reachable = {self.largest_batch(settings) for settings in self.variants()}
        largest, banned = max(reachable), self._config.search.banned_sizes
        spare = sizes_above(largest, 2 if self.default["draft_length"] else 0)
        unbanned_cover = [size for size in range(largest, MAX_BATCH + 1) if size not in banned][:1]
        unmet = (size for size in candidate_sizes(largest) if size > max(self.histogram))
        sizes = {*candidate_sizes(max(self.histogram)), *unmet, *reachable, *spare, *unbanned_cover}
        return sorted(sizes - set(banned))
