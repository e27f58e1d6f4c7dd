"""Lists of CUDA-graph batch sizes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from servetune.tuner.config import GraphsConfig

_MAX_CANDIDATES = 64


def default_sizes(max_batch: int) -> list[int]:
    """TensorRT-LLM's list with padding: 1, 2, 4, every 8 up to 128, then every 64."""
    rule = [1, 2, 4, *range(8, 128, 8), *range(128, max_batch, 64)]
    return [size for size in rule if size < max_batch] + [max_batch]


def candidate_sizes(largest_batch: int) -> list[int]:
    """Every size up to the largest batch. Past 64 of them, the small ones and an even spread."""
    if largest_batch <= _MAX_CANDIDATES:
        return list(range(1, largest_batch + 1))
    stride = 8 * math.ceil(largest_batch / 8 / (_MAX_CANDIDATES - 8))
    return [*range(1, 8), *range(stride, largest_batch, stride), largest_batch]


def cheapest_sizes(histogram: Mapping[int, int], step_ms: Mapping[int, float], limit: int) -> list[int]:
    """The list of at most `limit` sizes that runs the histogram's steps soonest, with padding.

    Exact: a size serves the batches above the size before it, so the best list that ends at a size
    extends a best list that ends at a smaller one. Ties go to the shorter list.
    """
    steps_up_to = list(accumulate(histogram.get(batch, 0) for batch in range(max(step_ms) + 1)))
    best: dict[int, tuple[float, int, list[int]]] = {0: (0.0, 0, [])}
    for _ in range(min(limit, len(step_ms))):
        best = {0: best[0]} | {
            size: min(
                (cost + (steps_up_to[size] - steps_up_to[last]) * ms, count + 1, [*sizes, size])
                for last, (cost, count, sizes) in best.items()
                if last < size
            )
            for size, ms in step_ms.items()
        }
    return min(found for size, found in best.items() if size >= max(histogram))[2]


@dataclass(frozen=True)
class GraphSpace:
    """Lists of at most `max_graphs` candidates that hold the largest one, padded or not."""

    candidates: Sequence[int]
    max_graphs: int

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        # Slots that name the same size merge, which is how a list comes to be shorter than the limit.
        slots = range(min(self.max_graphs, len(self.candidates)) - 1)
        return {f"size_{slot}": range(1, self.candidates[-1] + 1) for slot in slots} | {
            "padding": (True, False)
        }

    def point(self, graphs: GraphsConfig) -> dict[str, Any] | None:
        """None for a list that lies outside the space, as the user's own may."""
        largest, slots = self.candidates[-1], [name for name in self.axes if name != "padding"]
        sizes = [size for size in graphs.batch_sizes if size != largest]
        if len(sizes) > len(slots) or largest not in graphs.batch_sizes or set(sizes) - set(self.candidates):
            return None
        filled = sizes + [largest] * (len(slots) - len(sizes))
        return dict(zip(slots, filled, strict=True)) | {"padding": graphs.padding}

    def nearest(self, point: Mapping[str, Any], tried: Collection[GraphsConfig]) -> GraphsConfig | None:
        """The list at `point`. If it was tried, an untried one as few changes away as possible."""
        asked = [value for name, value in point.items() if name != "padding"]
        sizes = {min(self.candidates, key=lambda size: abs(size - value)) for value in asked}
        queue = [(frozenset({*sizes, self.candidates[-1]}), point["padding"])]
        seen = set(queue)
        for chosen, padding in queue:
            graphs = GraphsConfig(batch_sizes=tuple(chosen), padding=padding)
            if graphs not in tried:
                return graphs
            toggled = [(chosen ^ {size}, padding) for size in self.candidates[:-1]] + [(chosen, not padding)]
            fresh = [other for other in toggled if other not in seen and len(other[0]) <= self.max_graphs]
            queue += fresh
            seen.update(fresh)
        return None
