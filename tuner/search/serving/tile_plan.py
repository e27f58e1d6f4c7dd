"""`tune`'s tiles: for the shapes that its serving knobs can produce, and held to what they do for a step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import CPU_LABEL
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.size_costs import measure_size_costs
from servetune.tuner.search.tiles.space import shapes_to_tune
from servetune.tuner.search.tiles.trials import as_tiles, copy_bandwidth, search_tiles
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.timings import TunedShape


@dataclass(frozen=True)
class TilePlan:
    tuned: tuple[TunedShape, ...] = ()
    slower_rows: tuple[int, ...] = ()  # buckets of M whose winners made a whole step slower
    copy_gb_s: float | None = None

    @property
    def kept(self) -> list[TunedShape]:
        return [found for found in self.tuned if found.shape.bucket().m not in self.slower_rows]


def plan_tiles(job: Job[BuiltinBackend], batches: BatchModel) -> TilePlan:
    gpu, config = job.environment.gpu, job.config
    if not job.given.capabilities.takes_our_config:
        return TilePlan()  # the engine runs its own kernels
    if gpu is None:
        job.note(f"No GPU: skipping GEMM tiles, and searching the rest on the CPU. {CPU_LABEL}")
        return TilePlan()
    reasons = {
        "the model has no quantised layer (use model.quantization=mxfp8)": not job.loaded.gemms,
        "search.only_space is set": config.search.only_space,
        "gemm.backend is native": config.gemm.backend == "native",
        "search.tile_trials is 0": not config.search.tile_trials,
        "this workload has no decode step": not batches.histogram,
    }
    reason = next((text for text, holds in reasons.items() if holds), job.loaded.why_no_triton)
    if reason:
        job.note(f"Skipping GEMM tiles: {reason}.")
        return TilePlan()

    def search(keep: Callable[[TilePlan], None]) -> TilePlan:
        steps, rows = batches.steps_by_size_and_length(), Counter[int]()
        for (size, length), count in steps.items():
            rows[size * (1 + length)] += count
        tuned = search_tiles(job, shapes_to_tune(job.loaded.gemms, rows), gpu, budget_share=0.5)
        slower = _slower_in_a_step(job, tuned, steps)
        plan = TilePlan(tuple(tuned), slower, copy_bandwidth(job))
        keep(plan)
        return plan

    is_of_the_default = not job.study or job.study.default.config == config
    step = StudyStep("tiles", () if is_of_the_default else (job.default,))
    plan = succeeded(job.once(step, TypeAdapter(TilePlan), search), "The tile search")
    if plan.slower_rows:
        rows = ", ".join(map(str, plan.slower_rows))
        job.note(f"At M = {rows} the given tiles stay: the search's winners did not speed up a whole step.")
    return plan


def _slower_in_a_step(
    job: Job[BuiltinBackend], tuned: Sequence[TunedShape], steps: Counter[tuple[int, int]]
) -> tuple[int, ...]:
    """A tile is timed after launches of its own kind, but serves after others, which it may overlap less."""

    def bucket(size: int, length: int) -> int:
        return Shape(size * (1 + length), 1, 1).bucket().m

    changed = {
        found.shape.bucket().m
        for found in tuned
        if (found.shape.bucket(), found.tile) not in job.given_tiles.tiles
    }
    commonest = {bucket(*step): step for step in sorted(steps, key=steps.__getitem__)}
    sizes_by_length = defaultdict(list)
    for size, length in (commonest[rows] for rows in changed):
        sizes_by_length[length].append(size)
    slower = []
    for length, sizes in sizes_by_length.items():
        before, after = (
            measure_size_costs(job, sizes, length, tiles)
            for tiles in (job.given_tiles.tiles, as_tiles(tuned, job.given_tiles.tiles))
        )
        slower += [bucket(size, length) for size in sizes if after[size].step_ms > before[size].step_ms]
    return tuple(sorted(slower))
