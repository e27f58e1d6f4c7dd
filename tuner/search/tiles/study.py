"""The choice among one shape's tiles."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.search.sampling.study import Study
from servetune.tuner.search.tiles.model import TileModel
from servetune.tuner.search.tiles.space import TileSpace
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.timings import TunedShape

_FINALISTS = 3
_FINAL_ROUNDS = 3
# Timing one tile twice differs by about this much, so a smaller gain keeps the default.
_NOISE = 0.01

Timer = Callable[[Tile], float | Failure]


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
            outcome = time(tile)
            if isinstance(outcome, Failure):
                del passed[tile]
            else:
                passed[tile].append(outcome)
        times = {tile: statistics.median(timed) for tile, timed in passed.items()}
        if default not in times:
            return None
        best = min(times, key=lambda tile: times[tile] * (1 if tile == default else 1 + _NOISE))
        return TunedShape(self.shape, best, times[best], times[default], len(self.times))
