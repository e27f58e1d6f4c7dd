"""Lists of CUDA-graph batch sizes, searched together with the draft length."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from servetune.tuner.config import MAX_BATCH, GraphsConfig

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


def sizes_above(batch: int, count: int) -> list[int]:
    """The next sizes of the default rule."""
    return [size for size in default_sizes(MAX_BATCH) if size > batch][:count]


@dataclass(frozen=True)
class Knobs:
    graphs: GraphsConfig
    draft_length: int  # 0 without a draft

    def __str__(self) -> str:
        return f"{self.graphs}, draft length {self.draft_length}" if self.draft_length else str(self.graphs)


@dataclass(frozen=True)
class GraphSpace:
    """Lists of at most `max_graphs` candidates, of which exactly one, the cover, holds the largest batch."""

    candidates: Sequence[int]
    largest_batch: int
    max_graphs: int
    draft_lengths: Sequence[int] = (0,)

    @property
    def _smaller(self) -> list[int]:
        return [size for size in self.candidates if size < self.largest_batch]

    @property
    def _slots(self) -> list[str]:
        return [f"size_{slot}" for slot in range(min(self.max_graphs - 1, len(self._smaller)))]

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        # A slot at the largest batch is empty, and slots of one size merge: so lists get shorter.
        return dict.fromkeys(self._slots, range(1, self.largest_batch + 1)) | {
            "cover": [size for size in self.candidates if size >= self.largest_batch],
            "padding": (True, False),
            "draft_length": self.draft_lengths,
        }

    def point(self, knobs: Knobs) -> dict[str, Any] | None:
        """None for a list that lies outside the space, as the user's own may."""
        *sizes, cover = knobs.graphs.batch_sizes or (0,)
        if (
            len(sizes) > len(self._slots)
            or set(sizes) - set(self._smaller)
            or cover not in self.axes["cover"]
        ):
            return None
        filled = dict.fromkeys(self._slots, self.largest_batch) | dict(zip(self._slots, sizes, strict=False))
        return filled | {"cover": cover, "padding": knobs.graphs.padding, "draft_length": knobs.draft_length}

    def nearest(self, point: Mapping[str, Any], tried: Collection[Knobs]) -> Knobs | None:
        """What lies at `point`. If that was tried, something untried as few changes away as possible."""
        smaller, axes = self._smaller, self.axes
        snapped = {min(self.candidates, key=lambda size: abs(size - point[slot])) for slot in self._slots}
        queue = [(frozenset(snapped & set(smaller)), point["cover"], point["padding"], point["draft_length"])]
        seen = set(queue)
        for sizes, cover, padding, length in queue:
            knobs = Knobs(GraphsConfig(batch_sizes=(*sizes, cover), padding=padding), length)
            if knobs not in tried:
                return knobs
            neighbours = [
                *((sizes, cover, padding, other) for other in self.draft_lengths),
                *((sizes ^ {size}, cover, padding, length) for size in smaller),
                *((sizes, other, padding, length) for other in axes["cover"]),
                (sizes, cover, not padding, length),
            ]
            fresh = [other for other in neighbours if other not in seen and len(other[0]) < self.max_graphs]
            queue += fresh
            seen.update(fresh)
        return None
