"""One study for each GEMM shape. They advance together, so that a round's tiles compile in parallel."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from servetune.kernels.gemm_rules import legal_tiles
from servetune.kernels.gemm_tiles import Gpu, Shape, Tile
from servetune.tuner.console import progress_bar
from servetune.tuner.job import Job
from servetune.tuner.spaces.tiles import TileSpace
from servetune.tuner.studies import Study
from servetune.tuner.tracking import TrackedRun
from servetune.tuner.trial import Failure, Tiles

_TILES_PER_ROUND = 4
_FINALISTS = 3
_FINAL_ROUNDS = 3
# Timing one tile twice differs by about this much, so a smaller gain keeps the default.
_NOISE = 0.01


@dataclass(frozen=True)
class TunedShape:
    shape: Shape
    tile: Tile
    tuned_us: float
    default_us: float
    trials: int


def as_tiles(tuned: Sequence[TunedShape], given: Tiles) -> Tiles:
    return tuple(sorted((dict(given) | {found.shape.bucket(): found.tile for found in tuned}).items()))


def as_records(tuned: Sequence[TunedShape]) -> list[dict[str, Any]]:
    return [asdict(found) for found in tuned]


def search_tiles(job: Job, shapes: Sequence[Shape], gpu: Gpu, budget_share: float = 1.0) -> list[TunedShape]:
    """Stops asking once `budget_share` of search.timeout_s has passed."""
    with ExitStack() as runs, progress_bar(f"Tiles for {len(shapes)} shapes") as progress:
        searches = [
            _ShapeSearch(job, shape, gpu, runs.enter_context(job.tracked.child(f"tiles {shape}", "shape")))
            for shape in shapes
        ]
        done, total = 0, len(shapes) * job.config.search.tile_trials
        while asked := [
            (s, tile) for s in searches for tile in islice(iter(s.study.ask, None), _TILES_PER_ROUND)
        ]:
            job.backend.compile_tiles(tuple((search.shape, tile) for search, tile in asked))
            for search, tile in asked:
                search.run_trial(tile)
                done += 1
                progress(done / total)
            if job.budget_spent() >= budget_share:
                break
        return [found for search in searches if (found := search.conclude())]


def fastest(
    time: Callable[[Tile], float | Failure], shape: Shape, default: Tile, ranked: Sequence[Tile]
) -> TunedShape | None:
    """Times the leaders afresh, in turns with the default: the best of many noisy times flatters.

    None if the default fails.
    """
    finalists = list(dict.fromkeys([default, *ranked[:_FINALISTS]]))
    rounds = [{tile: time(tile) for tile in finalists} for _ in range(_FINAL_ROUNDS)]
    times = {}
    for tile in finalists:
        passed = [us for timed in rounds if not isinstance(us := timed[tile], Failure)]
        if len(passed) == _FINAL_ROUNDS:
            times[tile] = statistics.median(passed)
    if default not in times:
        return None
    best = min(times, key=lambda tile: times[tile] * (1 if tile == default else 1 + _NOISE))
    return TunedShape(shape, best, times[best], times[default], len(ranked))


class _ShapeSearch:
    def __init__(self, job: Job, shape: Shape, gpu: Gpu, tracked: TrackedRun) -> None:
        self._job, self.shape, self._tracked = job, shape, tracked
        legal = legal_tiles(shape, job.config.gemm.activations, gpu)
        self._default = legal[0]
        first = [self._default, dict(job.given_tiles).get(shape.bucket(), self._default)]
        self.study: Study[Tile] = Study(
            job.studies,
            f"{job.tracked.id}/tiles {shape}",
            TileSpace(legal),
            "minimize",
            first,
            job.config.search.tile_trials,
            seed=hash((job.config.seed, shape)) % 2**32,
        )

    def run_trial(self, tile: Tile) -> None:
        with self._tracked.child(str(tile), "tile") as child:
            outcome = self._time(tile)
            params = self._job.config.plain() | {"shape": asdict(self.shape), "tile": asdict(tile)}
            if isinstance(outcome, Failure):
                child.log(params)
                child.fail(outcome.reason)
            else:
                child.log(params, {"gemm_us": outcome})
        self.study.tell(tile, outcome)

    def conclude(self) -> TunedShape | None:
        found = fastest(self._time, self.shape, self._default, self.study.ranked())
        if not found:
            self._tracked.fail("the default tile failed")
            self._job.note(f"{self.shape} was not tuned: its default tile failed. MLflow has the reason.")
            return None
        self._tracked.log(
            {"shape": asdict(self.shape), "tile": asdict(found.tile)},
            {"gemm_us": found.tuned_us, "default_gemm_us": found.default_us},
        )
        return found

    def _time(self, tile: Tile) -> float | Failure:
        return self._job.backend.time_tile(self.shape, tile, self._job.config.gemm.activations)
