"""What a decode step costs at each graph size, as the backend measures it."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import TypeAdapter

from servetune.kernels.gemm.tiles import Tiles
from servetune.tuner.base.console import progress_bar
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.graph_solver import Costs
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import Failure, succeeded
from servetune.tuner.trials.timings import SizeCost
from servetune.tuner.trials.trial import Trial

_COSTS = TypeAdapter(dict[int, SizeCost])


def measure_size_costs(job: Job[Any], sizes: Iterable[int], draft_length: int, tiles: Tiles) -> Costs:
    config = job.config
    timed = config.changed(
        {
            "graphs.batch_sizes": list(sizes),
            "graphs.padding": True,
            "draft.length": draft_length or config.draft.length,
            "engine.max_batch": max([config.engine.max_batch, *config.search.max_batches]),
        }
    )
    trial, drafts = Trial(timed, tiles, config), f", draft length {draft_length}" if draft_length else ""

    def measure(keep: Callable[[object], None]) -> dict[int, SizeCost] | Failure:
        with progress_bar(f"Step cost at {len(timed.graphs.batch_sizes)} sizes{drafts}") as progress:
            costs: dict[int, SizeCost] | Failure = job.pool.on_one(
                lambda backend: backend.size_costs(trial, progress)
            )
            keep(costs)
        return costs

    return succeeded(job.once(StudyStep("sizes", (trial,)), _COSTS, measure), "Timing the graph sizes")


def costs_by_draft_length(job: Job[Any], batches: BatchModel, tiles: Tiles) -> dict[int, Costs]:
    """On a GPU a step's cost jumps where M passes a tile's height, so each draft length has its own."""
    lengths = batches.values_of("draft_length") if job.environment.gpu else [job.config.draft.tokens]
    return {length: measure_size_costs(job, batches.candidate_sizes(), length, tiles) for length in lengths}
