"""What a decode step costs at each graph size, as the backend measures it."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import TypeAdapter

from servetune.kernels.gemm.tiles import Tiles
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.sections.serving import MAX_BATCH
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
    draft = config.draft
    name = "ngram" if draft_length and not draft.tokens else draft.name  # the only one that needs no head
    # A draft that pauses is kept up to date, so it stays loaded for a length that no batch reaches.
    paused = [[MAX_BATCH, 0], [MAX_BATCH + 1, draft.tokens]] if draft.tokens and not draft_length else None
    timed = config.changed(
        {
            "graphs.batch_sizes": list(sizes),
            "graphs.padding": True,
            "draft.name": name,
            "draft.length": draft_length or draft.length,
            "draft.schedule": paused,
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


def costs_by_draft_length(
    job: Job[Any], batches: BatchModel, tiles: Tiles, scheduled: Iterable[int]
) -> dict[int, Costs]:
    """On a GPU a step's cost jumps where M passes a tile's height, so each draft length has its own.

    `scheduled` holds the lengths that a schedule is solved from.
    """
    lengths = {
        *job.config.draft.lengths,
        *scheduled,
        *(batches.draft_lengths() if job.environment.gpu else ()),
    }
    return {n: measure_size_costs(job, batches.candidate_sizes(), n, tiles) for n in sorted(lengths)}
