"""One study for each GEMM shape. They advance together, so that a round's tiles compile in parallel."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice

from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.gemm.tiles import Gpu, Shape, Tile
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.sampling.study import Study
from servetune.tuner.search.tiles.model import TileModel
from servetune.tuner.search.tiles.space import FEWEST_TRIALS, TileSpace, shape_distance, share_out
from servetune.tuner.stores.timings import TunedShape
from servetune.tuner.tracking.runs import TrackedRun
from servetune.tuner.traffic.workloads import digest
from servetune.tuner.trials.trial import Failure, Tiles

TILES_PER_ROUND = 4
_NEIGHBOURS = 2
_FINALISTS = 3
_FINAL_ROUNDS = 3
# Timing one tile twice differs by about this much, so a smaller gain keeps the default.
_NOISE = 0.01

Timer = Callable[[Tile], float | Failure]


def as_tiles(tuned: Sequence[TunedShape], given: Tiles) -> Tiles:
    return tuple(sorted((dict(given) | {found.shape.bucket(): found.tile for found in tuned}).items()))


class TileStudy:
    """Chooses among one shape's tiles, of which the first is the default."""

    def __init__(self, shape: Shape, gpu: Gpu, tiles: Sequence[Tile], sampler: str, seed: int) -> None:
        self.shape, self.tiles = shape, tiles
        self.study: Study[Tile] = Study(TileSpace(tiles), ["minimize"], sampler, seed)
        self.times: dict[Tile, float] = {}
        self._model = TileModel(shape, gpu, tiles, seed) if sampler == "model" else None

    def ask(self, count: int, hints: Sequence[Tile] = ()) -> list[Tile]:
        def preferred() -> Iterator[Tile | None]:
            yield from (self.tiles[0], *hints)
            if self._model:
                yield self._model.propose(self.times, self.study.tried)

        return list(islice(iter(lambda: self.study.ask(preferred()), None), max(count, 0)))

    def tell(self, tile: Tile, outcome: float | Failure) -> None:
        self.study.tell(tile, outcome if isinstance(outcome, Failure) else [outcome])
        if not isinstance(outcome, Failure):
            self.times[tile] = outcome

    def ranked(self) -> list[Tile]:
        return sorted(self.times, key=self.times.__getitem__)

    def fastest(self, time: Timer) -> TunedShape | None:
        """Times the leaders afresh, in turns with the default: the best of many noisy times flatters.

        None if the default fails.
        """
        default = self.tiles[0]
        finalists = list(dict.fromkeys([default, *self.ranked()[:_FINALISTS]]))
        passed: dict[Tile, list[float]] = {tile: [] for tile in finalists}
        for tile in finalists * _FINAL_ROUNDS:
            if tile not in passed:
                continue
            if isinstance(outcome := time(tile), Failure):
                del passed[tile]
            else:
                passed[tile].append(outcome)
        times = {tile: statistics.median(timed) for tile, timed in passed.items()}
        if default not in times:
            return None
        best = min(times, key=lambda tile: times[tile] * (1 if tile == default else 1 + _NOISE))
        return TunedShape(self.shape, best, times[best], times[default], len(self.times))


def search_tiles(
    job: Job[BuiltinBackend], launches: Mapping[Shape, float], gpu: Gpu, budget_share: float = 1.0
) -> list[TunedShape]:
    """Stops asking once `budget_share` of search.timeout_s has passed."""
    mean_trials, timings = job.config.search.tile_trials, job.timings(job.config)
    winners = timings.starting_points() | dict(job.given.tiles)
    with ExitStack() as runs, progress_bar(f"Tiles for {len(launches)} shapes") as progress:
        searches = {
            shape: _ShapeSearch(
                job, shape, gpu, runs.enter_context(job.tracked.child(f"tiles {shape}", "shape"))
            )
            for shape in launches
        }
        if known := sum(len(search.tiles.times) for search in searches.values()):
            say(f"{known} tile timings are known from earlier runs.")

        def run_round(budgets: Mapping[Shape, int]) -> bool:
            asked = [(s, tiles) for s in searches.values() if (tiles := s.ask(budgets[s.shape], winners))]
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
        return [found for search in searches.values() if (found := job.pool.on_one(search.conclude))]


def _time_all(backend: BuiltinBackend, asked: Sequence[tuple["_ShapeSearch", Sequence[Tile]]]) -> None:
    backend.compile_tiles(tuple((search.shape, tile) for search, tiles in asked for tile in tiles))
    for search, tiles in asked:
        for tile in tiles:
            search.run_trial(backend, tile)


class _ShapeSearch:
    """A `TileStudy` with its stored timings and its MLflow runs."""

    def __init__(self, job: Job[BuiltinBackend], shape: Shape, gpu: Gpu, tracked: TrackedRun) -> None:
        self._job, self.shape, self._tracked = job, shape, tracked
        search, self._timings = job.config.search, job.timings(job.config)
        default, *others = legal_tiles(shape, job.config.gemm.activations, gpu)
        self._given = [tile for bucket, tile in job.given.tiles if bucket == shape.bucket()]
        offered = (tile for tile in others if not search.tile_designs or tile.design in search.tile_designs)
        tiles = list(dict.fromkeys([default, *self._given, *offered]))
        seed = hash((job.config.seed, (shape.m, shape.n, shape.k))) % 2**32
        self.tiles = TileStudy(shape, gpu, tiles, search.tile_sampler, seed)
        space = digest([self._timings.here.model_dump(), sorted(map(str, tiles))])
        self.tiles.study.keep_in(job.database.studies, f"tiles {shape} {space}")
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
        rows = self.tiles.tiles[0].block_m if self.shape.is_grouped else rows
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
        self._ended[tile] = outcome = backend.time_tile(self.shape, tile, self._job.config.gemm.activations)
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
        found, activations = self._timings.conclusion(self.shape), self._job.config.gemm.activations
        if not (found and found.trials == len(self.tiles.times) and found.tile in self.tiles.times):
            found = self.tiles.fastest(lambda tile: backend.time_tile(self.shape, tile, activations))
            if not found:
                self._tracked.fail("the default tile failed")
                self._job.note(f"{self.shape} was not tuned: its default tile failed.")
                return None
            self._timings.conclude(found)
        self._tracked.log(
            {"shape": asdict(self.shape), "tile": asdict(found.tile)},
            {"gemm_us": found.tuned_us, "default_gemm_us": found.default_us},
        )
        return found


def copy_bandwidth(job: Job[BuiltinBackend]) -> float | None:
    """In GB/s. It gives the floor that a report sets the tiles against."""
    found = job.pool.on_one(BuiltinBackend.copy_bandwidth)
    return None if isinstance(found, Failure) else found
