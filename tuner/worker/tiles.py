"""GEMMs by themselves: timing a tile, and `bench gemm`."""

from collections.abc import Sequence

import torch
from triton.errors import TritonError

from servetune.kernels.bench.fp8_trial import Fp8Trial
from servetune.kernels.bench.gemm_replay import GemmReplay
from servetune.kernels.bench.gemm_trial import GemmTrial
from servetune.kernels.bench.grouped_trial import GroupedTrial, held_weights
from servetune.kernels.gemm.checks import WrongResult
from servetune.kernels.gemm.precompile import precompile
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import Tile, Tiles
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.launch.timing import copy_bytes_per_ms
from servetune.kernels.shapes.gemm import Activations, Shape
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.services import TileService
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.timings import GroupedSpeed, Replay
from servetune.tuner.trials.trial import Gemms, Progress
from servetune.tuner.worker.fit import Outline

_GPU = torch.device("cuda")


class TileOperands:
    """They take hundreds of megabytes, so only the latest shape's are kept."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Shape, Activations], GemmTrial | GroupedTrial] = {}

    def of(self, shape: Shape, activations: Activations) -> GemmTrial | GroupedTrial:
        if (shape, activations) not in self._latest:
            self._latest.clear()
            torch.cuda.empty_cache()  # nothing else frees the pool of their graphs
            alone = Fp8Trial if shape.is_fp8 else GroupedTrial
            made = GemmTrial(shape, activations, _GPU) if shape.is_mxfp8_layer else alone(shape, _GPU)
            self._latest[shape, activations] = made
        return self._latest[shape, activations]

    def release(self) -> None:
        self._latest.clear()
        held_weights.cache_clear()


class TileTiming(TileService):
    def __init__(self, report: Progress, operands: TileOperands) -> None:
        self._report, self._operands = report, operands

    def gemms(self, config: Config) -> Gemms:
        model, _, _ = Outline(config.changed({"draft.name": "none"})).of(config.placements[0])
        return tuple(model.gemms().items())

    def compile(self, tiles: Tiles) -> None:
        precompile(tiles, _GPU)

    def time(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        try:
            return self._operands.of(shape, activations).microseconds(tile)
        except (TritonError, WrongResult) as error:  # these leave the device in good order
            return Failure(f"{type(error).__name__}: {error}")

    def copy_bandwidth(self) -> float:
        return copy_bytes_per_ms(_GPU) / 1e6

    def bench_grouped(self, shape: Shape, tile: Tile | None, activations: Activations) -> GroupedSpeed:
        trial, default = self._operands.of(shape, activations), default_tile(shape, describe_gpu(_GPU))
        assert isinstance(trial, GroupedTrial)
        times = trial.microseconds(tile or default), trial.microseconds(default), trial.peer_microseconds()
        return GroupedSpeed(shape, *times, trial.read_bytes)

    def replay(self, config: Config, shapes: Sequence[tuple[int, int, int]], tiles: Tiles) -> Replay:
        self._operands.release()
        replay = GemmReplay(shapes, config.gemm.activations, dict(tiles), _GPU)
        milliseconds, errors = {}, {}
        for done, rows in enumerate(config.bench.rows):
            self._report(done / len(config.bench.rows))
            milliseconds[rows], errors[rows] = replay.contest(rows)
        return Replay(milliseconds, errors, replay.why_no_marlin)
