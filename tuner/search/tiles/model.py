"""Which tile to time next: a Gaussian process over the legal tiles, around a rough guess at their cost."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.spatial.distance import cdist

from servetune.kernels.gemm.rules import shared_bytes
from servetune.kernels.gemm.tiles import FP8_DESIGNS, HOPPER_DESIGNS, Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape

# Chosen on the `design` pairs of tests/data/h100_tiles.json.xz. Times are logarithms throughout.
_LENGTH_SCALE = 2.0
_OPTIMISM = 1.5  # in standard deviations
_NOISE_VARIANCE = 0.01
_LEAST_SPREAD = 0.05
_JITTER = 0.003
_MOST_OBSERVATIONS = 200


class TileModel:
    def __init__(self, shape: Shape, gpu: Gpu, tiles: Sequence[Tile], seed: int) -> None:
        self._tiles = tiles
        self._index = {tile: index for index, tile in enumerate(tiles)}
        self._features = np.array([_features(tile, shape, gpu) for tile in tiles]) / _LENGTH_SCALE
        self._guess = np.array([_guess(tile, shape, gpu) for tile in tiles])
        self._rng = np.random.default_rng(seed)
        self._ranking: list[Tile] = []
        self._ranked_with = -1

    def propose(self, times: Mapping[Tile, float], tried: Collection[Tile]) -> Tile | None:
        """The untried tile that could be fastest."""
        if len(times) != self._ranked_with:
            bounds = self._lower_bounds(times) + self._rng.normal(0, _JITTER, len(self._tiles))
            self._ranking, self._ranked_with = [self._tiles[i] for i in bounds.argsort()], len(times)
        return next((tile for tile in self._ranking if tile not in tried), None)

    def _lower_bounds(self, times: Mapping[Tile, float]) -> np.ndarray:
        fastest = sorted(times, key=times.__getitem__)[:_MOST_OBSERVATIONS]
        if not fastest:
            return self._guess
        seen = [self._index[tile] for tile in fastest]
        residuals = np.log([times[tile] for tile in fastest]) - self._guess[seen]
        distances = math.sqrt(3) * cdist(self._features[seen], self._features)
        covariance = (1 + distances) * np.exp(-distances)  # Matern 3/2
        weights = np.linalg.solve(covariance[:, seen] + _NOISE_VARIANCE * np.eye(len(seen)), covariance)
        doubt = np.sqrt((1 - (weights * covariance).sum(axis=0)).clip(0))
        mean = self._guess + (residuals - residuals.mean()) @ weights
        return mean - _OPTIMISM * max(residuals.std(), _LEAST_SPREAD) * doubt


def _features(tile: Tile, shape: Shape, gpu: Gpu) -> list[float]:
    """Scaled so that a step of one changes the time about equally along each."""
    programs = tile.blocks(shape)[0] * tile.programs(shape, gpu)
    return [
        tile.design in ("stream", "widen"),
        0 if tile.design in HOPPER_DESIGNS else 8 if tile.design == "vendor" else 2,
        2 if tile.design in FP8_DESIGNS else 0,
        *map(math.log2, (tile.block_m, tile.block_n, tile.warps / tile.block_n, programs)),
        *(math.log2(count) / 2 for count in (tile.unroll, tile.split_k, tile.stages)),
        2 * shared_bytes(tile, shape) / gpu.shared_bytes,
        programs > gpu.multiprocessors,
    ]


def _guess(tile: Tile, shape: Shape, gpu: Gpu) -> float:
    """Reading the weights twice, idle multiprocessors, further waves and splits all cost time."""
    row_blocks = tile.blocks(shape)[0]
    programs = row_blocks * tile.programs(shape, gpu)
    if tile.design == "vendor":  # its sizes say nothing, and it is always worth one trial
        return -0.05
    if shape.is_grouped or tile.design == "plain":  # several of its programs share a multiprocessor
        busy = min(programs * tile.warps / (12 * gpu.multiprocessors), 1)
        return 0.25 * math.log(row_blocks / busy) + 0.015 * math.log2(tile.split_k * tile.block_m)
    waves = math.ceil(programs / gpu.multiprocessors)
    busy = programs / (waves * gpu.multiprocessors)
    # Only one of the Hopper kernel's programs fits on a multiprocessor.
    for_waves = 0.15 * math.log(waves) + 0.05 if waves > 1 else 0.0
    by_design = for_waves if tile.design in HOPPER_DESIGNS else 0.15
    return 0.25 * math.log(row_blocks / min(busy / 0.7, 1)) + 0.015 * math.log2(tile.split_k) + by_design
