"""GEMM tiles: which shapes need one, how much effort each gets, and the tiles of one shape."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.base.identity import identity

FEWEST_TRIALS = 4
_FAR = 100  # a distance that no difference in sizes reaches


def shapes_to_tune(gemms: Iterable[tuple[Shape, int]], steps_by_rows: Mapping[int, int]) -> dict[Shape, int]:
    """One shape for each tile-table bucket, at the commonest M in it, with the bucket's launches.

    `gemms` holds the shapes of one step, with their counts.
    """
    launches: Counter[Shape] = Counter()
    timed_at = {}
    for weights, count in gemms:
        for rows, steps in sorted(steps_by_rows.items(), key=lambda item: item[::-1]):
            shape = weights.at(rows)
            launches[shape.bucket()] += count * steps
            timed_at[shape.bucket()] = shape
    return {timed_at[bucket]: launches[bucket] for bucket in sorted(timed_at)}


def share_out(
    mean_trials: int, time_spent: Mapping[Shape, float], most: Mapping[Shape, int]
) -> dict[Shape, int]:
    """Trials in proportion to the time spent, but a few for every shape, and no more than it has tiles."""
    trials = {shape: min(FEWEST_TRIALS, mean_trials, most[shape]) for shape in time_spent}
    left = mean_trials * len(trials) - sum(trials.values())
    queue = [(trials[shape] / spent, shape) for shape, spent in time_spent.items() if spent]
    heapq.heapify(queue)
    while left and queue:
        _, shape = heapq.heappop(queue)
        if trials[shape] < most[shape]:
            trials[shape], left = trials[shape] + 1, left - 1
            heapq.heappush(queue, (trials[shape] / time_spent[shape], shape))
    return trials


def shape_distance(one: Shape, other: Shape) -> float:
    sizes = (one.bucket().m, other.bucket().m), (one.n, other.n), (one.k, other.k)
    unlike = (one.weights, one.experts) != (other.weights, other.experts)
    return (_FAR if unlike else 0) + sum(abs(math.log2(a / b)) for a, b in sizes)


@dataclass(frozen=True)
class TileSpace:
    legal: Sequence[Tile]

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        return {f.name: sorted({getattr(tile, f.name) for tile in self.legal}) for f in fields(Tile)}

    def point(self, tile: Tile) -> dict[str, Any]:
        return asdict(tile)

    def identity(self, tile: Tile) -> str:
        return identity(tile)

    def nearest(self, point: Mapping[str, Any], tried: Collection[Tile]) -> Tile | None:
        """The untried legal tile that is closest to `point`, so that no trial goes to an illegal one."""

        def distance(tile: Tile) -> float:
            ratios = (getattr(tile, name) / value for name, value in point.items() if name != "design")
            for_design = 0 if tile.design == point["design"] else _FAR
            return for_design + sum(abs(math.log2(ratio)) for ratio in ratios)

        return min((tile for tile in self.legal if tile not in tried), key=distance, default=None)
