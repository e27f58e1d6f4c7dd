"""One study for each GEMM shape. They advance together, so that a round's tiles compile in parallel."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, astuple, replace
from functools import partial

from servetune.dashboards.base.numbers import counted
from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.gemm.tiles import Tile, Tiles
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.base.identity import identity
from servetune.tuner.jobs.job import Job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TileService
from servetune.tuner.search.tiles.space import FEWEST_TRIALS, shape_distance, share_out
from servetune.tuner.search.tiles.study import TileStudy
from servetune.tuner.stores import format_1
from servetune.tuner.tracking.runs import TrackedRun
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.timings import TunedShape

TILES_PER_ROUND = 4
_NEIGHBOURS = 2


def as_tiles(tuned: Sequence[TunedShape], given: Tiles) -> Tiles:
    return tuple(sorted((dict(given) | {found.shape.bucket(): found.tile for found in tuned}).items()))


def search_tiles(
    job: Job[BuiltinBackend], launches: Mapping[Shape, float], gpu: Gpu, budget_share: float = 1.0
) -> list[TunedShape]:
    """Stops asking once `budget_share` of search.timeout_s has passed."""
    mean_trials, timings = job.config.search.tile_trials, job.timings(job.config)
    winners = timings.starting_points() | dict(job.given_tiles.tiles)
    with ExitStack() as runs, progress_bar(f"Tiles for {counted(len(launches), 'shape')}") as progress:
        searches = {
            shape: _ShapeSearch(
                job, shape, gpu, runs.enter_context(job.tracked.child(f"tiles {shape}", "shape"))
            )
            for shape in launches
        }
        if known := sum(len(search.tiles.times) for search in searches.values()):
            say(f"{known} tile timings are known from earlier runs.")

        def run_round(budgets: Mapping[Shape, int]) -> bool:
            rounds = [(search, search.ask(budgets[search.shape], winners)) for search in searches.values()]
            asked = [(search, tiles) for search, tiles in rounds if tiles]
            workers = min(len(job.pool.backends), len(asked))
            job.pool.share(_time_all, (asked[start::workers] for start in range(workers)))
            progress(sum(len(s.tiles.study.tried) for s in searches.values()) / (mean_trials * len(searches)))
            return bool(asked)

        # The first round has the default tiles, whose times say where a step's time goes.
        run_round(dict.fromkeys(launches, min(FEWEST_TRIALS, mean_trials)))
        time_spent = {shape: launches[shape] * search.default_us for shape, search in searches.items()}
        budgets = share_out(mean_trials, time_spent, {s: len(searches[s].tiles.tiles) for s in searches})
        while job.budget_spent() < budget_share and run_round(budgets):
            winners |= {shape: best for shape, s in searches.items() for best in s.tiles.ranked()[:1]}
        concluded = [job.pool.on_one(search.conclude) for search in searches.values()]
        return [found for found in concluded if found]


def _time_all(backend: BuiltinBackend, asked: Sequence[tuple["_ShapeSearch", Sequence[Tile]]]) -> None:
    all_tiles = tuple((search.shape, tile) for search, tiles in asked for tile in tiles)
    # If one tile brings the compiler down, it does so again when it is timed, and fails alone.
    backend.attempt(call_of(TileService.compile, all_tiles))
    for search, tiles in asked:
        for tile in tiles:
            search.run_trial(backend, tile)


class _ShapeSearch:
    """A `TileStudy` with its stored timings and its MLflow runs."""

    def __init__(self, job: Job[BuiltinBackend], shape: Shape, gpu: Gpu, tracked: TrackedRun) -> None:
        self._job, self.shape, self._tracked = job, shape, tracked
        search, self._timings = job.config.search, job.timings(job.config)
        default, *others = legal_tiles(shape, job.config.gemm.activations, gpu)
        self._given = [tile for bucket, tile in job.given_tiles.tiles if bucket == shape.bucket()]
        offered = (tile for tile in others if not search.tile_designs or tile.design in search.tile_designs)
        tiles = list(dict.fromkeys([default, *self._given, *offered]))
        seed = hash((job.config.seed, (shape.m, shape.n, shape.k))) % 2**32
        self.tiles = TileStudy(shape, gpu, tiles, search.tile_sampler, seed)
        self.tiles.study.keep_in(job.database.optuna, self._optuna_name(), format_1.tile_text)
        self._ended = {tile: outcome for tile, outcome in self._timings.of(shape).items() if tile in tiles}
        for tile, outcome in self._ended.items():
            self.tiles.tell(tile, outcome)
        self._hints_left = 2 * _NEIGHBOURS

    @property
    def default_us(self) -> float:
        return self.tiles.times.get(self.tiles.tiles[0], 0.0)

    def ask(self, budget: int, winners: Mapping[Shape, Tile]) -> list[Tile]:
        """The nearest shapes' winners come before the sampler's choices, but only a few in all."""
        tried, rows = self.tiles.study.tried, min(self.shape.bucket().m, 128)
        nearest = sorted(winners, key=lambda other: shape_distance(self.shape, other))[: 1 + _NEIGHBOURS]
        rows = self.tiles.tiles[0].block_m if self.shape.is_grouped or self.shape.experts else rows
        resized = (replace(winners[s], block_m=rows) if s.m != self.shape.m else winners[s] for s in nearest)
        usable = [tile for tile in dict.fromkeys(resized) if tile in self.tiles.tiles and tile not in tried]
        hints = usable[: min(self._hints_left, _NEIGHBOURS)]
        self._hints_left -= len(hints)
        # Earlier runs' timings count against the budget, but the default and the given tile always compete.
        owed = len({self.tiles.tiles[0], *self._given} - tried)
        return self.tiles.ask(min(max(budget - len(tried), owed), TILES_PER_ROUND), [*self._given, *hints])

    def run_trial(self, backend: BuiltinBackend, tile: Tile) -> None:
        if tile in self._ended:  # by a backend that was lost later in this round
            return
        child = self._tracked.child(str(tile), "tile")
        self._ended[tile] = outcome = self._time(backend, tile)
        child.log(self._job.config.of_a_trial() | {"shape": asdict(self.shape), "tile": asdict(tile)})
        if isinstance(outcome, Failure):
            child.fail(outcome.reason)
            self._job.note(f"{self.shape}: {tile} {outcome}")
        else:
            child.log(metrics={"gemm_us": outcome})
        with child.ending():
            self._timings.add(self.shape, tile, outcome)
        self.tiles.tell(tile, outcome)

    def conclude(self, backend: BuiltinBackend) -> TunedShape | None:
        found = self._timings.conclusion(self.shape)
        if not (found and found.trials == len(self.tiles.times) and found.tile in self.tiles.times):
            found = self.tiles.fastest(partial(self._time, backend))
            if not found:
                self._tracked.fail("the default tile failed")
                self._job.warn("run_failed", f"{self.shape} was not tuned: its default tile failed.")
                return None
            self._timings.conclude(found)
        self._tracked.log(
            {"shape": asdict(self.shape), "tile": asdict(found.tile)},
            {"gemm_us": found.tuned_us, "default_gemm_us": found.default_us},
        )
        return found

    def _time(self, backend: BuiltinBackend, tile: Tile) -> float | Failure:
        return backend.attempt(call_of(TileService.time, self.shape, tile, self._job.config.gemm.activations))

    def _optuna_name(self) -> str:
        shape, origin, tiles = self.shape, self._timings.origin(self.shape), self.tiles.tiles
        earlier = format_1.tile_study_name(shape, origin, tiles)
        if self._job.database.optuna.has_study(earlier):
            return earlier
        space = identity([shape, origin, sorted(tiles, key=astuple)])
        return f"tiles M={shape.m} N={shape.n} K={shape.k} {space}"


def copy_bandwidth(job: Job[BuiltinBackend]) -> float | None:
    """In GB/s. It gives the floor that a report sets the tiles against."""
    found = job.pool.on_one(lambda backend: backend.attempt(call_of(TileService.copy_bandwidth)))
    return None if isinstance(found, Failure) else found
