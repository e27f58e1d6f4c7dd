"""A tile: which design runs a GEMM, and how its work is cut up. No torch here."""

from dataclasses import dataclass
from typing import Literal

from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape

Design = Literal["widen", "skinny", "diagonal", "scaled", "ring", "stream", "direct", "plain", "vendor"]
FP8_DESIGNS = ("diagonal", "scaled")  # they multiply MXFP8 activations as they are
HOPPER_DESIGNS = ("ring", "stream")  # one kernel, with K split by tile or over the whole GPU


@dataclass(frozen=True)
class Tile:
    design: Design
    block_m: int
    block_n: int
    unroll: int  # steps along K in one pipeline stage
    split_k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        if self.design == "vendor":
            return self.design
        return (
            f"{self.design} {self.block_m}x{self.block_n} u{self.unroll} "
            f"k{self.split_k} w{self.warps} s{self.stages}"
        )

    def blocks(self, shape: Shape) -> tuple[int, int]:
        rows = max(-(-shape.pairs // self.block_m), round(shape.active))
        return rows, -(-shape.n // self.block_n)

    def programs(self, shape: Shape, gpu: Gpu) -> int:
        """For each block of rows."""
        rows, columns = self.blocks(shape)
        if self.design != "stream":
            return columns * self.split_k
        return max(1, min(gpu.multiprocessors // rows, columns * shape.steps // self.unroll))


Tiles = tuple[tuple[Shape, Tile], ...]  # by bucket


GemmBackend = Literal["auto", "native", "triton"]
