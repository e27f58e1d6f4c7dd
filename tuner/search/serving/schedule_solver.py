"""The draft length of each graph size, and the list of sizes, that give a workload's tokens soonest."""

from collections.abc import Mapping
from dataclasses import replace

from servetune.runtime.scheduling.draft_schedule import DraftSchedule, merged
from servetune.tuner.search.serving.graph_solver import Costs, ListLimits, cheapest_sizes

# A size keeps the length of the one below it unless another is this much faster, so that noise adds no step.
_WORTH_A_CHANGE = 1.01


def cheapest_schedule(
    histogram: Mapping[int, int],
    costs: Mapping[int, Costs],
    yields: Mapping[int, float],
    limits: ListLimits,
    cover: int,
) -> tuple[list[int], DraftSchedule] | None:
    """`costs` and `yields` are by draft length. The schedule changes only at a size, so each takes one graph.

    A batch's requests need the same tokens at any length. So a size costs its time for one token at its best
    length, and the list is again a shortest path.
    """

    def token_ms(size: int, length: int) -> float:
        return costs[length][size].step_ms / yields[length]

    best = {size: min(yields, key=lambda length: token_ms(size, length)) for size in costs[max(yields)]}
    at_their_best = {size: replace(costs[n][size], step_ms=token_ms(size, n)) for size, n in best.items()}
    sizes = cheapest_sizes(histogram, at_their_best, limits, cover)
    if not sizes:
        return None
    steps, length = [], best[sizes[0]]
    for size in sizes:
        if token_ms(size, length) > _WORTH_A_CHANGE * token_ms(size, best[size]):
            length = best[size]
        steps.append((size, length))
    return sizes, merged(steps)
