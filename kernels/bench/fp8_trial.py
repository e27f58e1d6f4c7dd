"""Checks and times FP8 GEMM tiles on random operands. Experts get the grouped trial's modelled routing."""

import torch

from servetune.kernels.bench.grouped_trial import GroupedTrial
from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.formats.fp8_input import quantize_input
from servetune.kernels.formats.matrix import Matrix
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.fp8.launch import fp8_native, fp8_tiled
from servetune.kernels.gemm.tiles import Tile


class Fp8Trial(GroupedTrial):
    """The input is quantised beforehand, as the kernel before the GEMM does in a model."""

    def _prepared(self, x: torch.Tensor) -> torch.Tensor:
        self._input = quantize_input(x, Scaling(by_block=self._shape.weights == "fp8_block"))
        return self._input.values(torch.float64)

    def _tiled(self, weight: Matrix, groups: Groups | None, tile: Tile) -> torch.Tensor:
        assert isinstance(weight, Fp8)
        return fp8_tiled(self._input, weight, groups, tile)

    def _native(self, weight: Matrix) -> torch.Tensor:
        assert isinstance(weight, Fp8)
        return fp8_native(self._input, weight)
