"""The cheapest graph list for a histogram of batches, found exactly.

A size serves the batches above the size before it. So a list is a path through the sizes in ascending
order, and the cheapest list is a shortest path.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from servetune.tuner.trials.timings import SizeCost

Costs = Mapping[int, SizeCost]


@dataclass(frozen=True)
class ListLimits:
    count: int
    memory_bytes: float = math.inf
    capture_s: float = math.inf

    def allow(self, sizes: Collection[int], costs: Costs) -> bool:
        return (
            len(sizes) <= self.count
            and sum(costs[size].own_bytes for size in sizes) + costs[max(sizes)].pool_bytes
            <= self.memory_bytes
            and sum(costs[size].capture_s for size in sizes) <= self.capture_s
        )


def cheapest_sizes(
    histogram: Mapping[int, int], costs: Costs, limits: ListLimits, cover: int = 0
) -> list[int] | None:
    """The padded list that runs the histogram's steps soonest, and holds a batch of `cover` too.

    Only the sizes in `costs` are used. None if no list keeps the limits.
    """
    sizes = np.array([0, *sorted(costs)])
    can_end = sizes >= max(*histogram, cover)
    if not can_end.any():
        return None
    steps_up_to = np.array([sum(n for batch, n in histogram.items() if batch <= size) for size in sizes])
    step_ms = np.array([0, *(costs[size].step_ms for size in sizes[1:])])
    # arcs[i, j] is the time spent in size j when size i comes before it.
    arcs = np.where(sizes[:, None] < sizes, (steps_up_to - steps_up_to[:, None]) * step_ms, np.inf)
    found = sizes[_shortest_path(arcs, can_end, limits.count)].tolist()
    if limits.allow(found, costs):
        return found
    path = _shortest_path_within(arcs, can_end, [SizeCost(0), *(costs[size] for size in sizes[1:])], limits)
    return path and sizes[path].tolist()


def _shortest_path(arcs: np.ndarray, can_end: np.ndarray, most_arcs: int) -> list[int]:
    """From node 0, which is left out. Ties go to the path with fewer nodes."""
    totals = [arcs[0]]  # by the count of arcs, then by the last node
    for _ in range(min(most_arcs, len(arcs) - 1) - 1):
        totals.append((totals[-1][:, None] + arcs).min(axis=0))
    ended = np.where(can_end, totals, np.inf)
    count, last = np.argwhere(ended <= ended.min() * (1 + 1e-12))[0]
    path = [int(last)]
    for before in reversed(totals[:count]):
        path.append(int((before + arcs[:, path[-1]]).argmin()))
    return path[::-1]


def _shortest_path_within(
    arcs: np.ndarray, can_end: np.ndarray, nodes: Sequence[SizeCost], limits: ListLimits
) -> list[int] | None:
    """With memory or capture time binding it is an integer program: a variable for each arc, and each end."""
    from scipy import optimize, sparse  # slow to import, and rarely needed

    (tails, heads), (ends,) = np.isfinite(arcs).nonzero(), can_end.nonzero()
    leaves, no_ends = np.concatenate([tails, ends]), np.zeros(len(ends))
    shape, variables = (len(nodes), len(leaves)), np.arange(len(leaves))
    outflow = sparse.coo_array((np.ones(len(leaves)), (leaves, variables)), shape)
    inflow = sparse.coo_array((np.ones(len(heads)), (heads, variables[: len(heads)])), shape)
    at_start = (np.arange(len(nodes)) == 0).astype(float)
    uses = np.array(
        [
            [*np.ones(len(heads)), *no_ends],
            [*(nodes[i].own_bytes for i in heads), *(nodes[i].pool_bytes for i in ends.tolist())],
            [*(nodes[i].capture_s for i in heads), *no_ends],
        ]
    )
    bounds = np.array([limits.count, limits.memory_bytes, limits.capture_s])
    units = np.maximum(uses.max(axis=1), 1e-9) / 1e3  # the solver's tolerances are absolute
    solved = optimize.milp(
        np.concatenate([arcs[tails, heads], no_ends]),
        integrality=1,
        bounds=optimize.Bounds(0, 1),
        constraints=[
            optimize.LinearConstraint(outflow - inflow, at_start, at_start),
            optimize.LinearConstraint(uses / units[:, None], ub=bounds / units),
        ],
        options={"mip_rel_gap": 0},
    )
    return sorted(heads[solved.x[: len(heads)] > 0.5].tolist()) if solved.success else None
