"""The values that describe an MXFP8 GEMM: its shape, its tile and the GPU. No torch here."""

from dataclasses import dataclass
from typing import Literal

Activations = Literal["bf16", "mxfp8"]
Design = Literal["widen", "skinny", "diagonal", "scaled", "ring", "stream"]
FP8_DESIGNS = ("diagonal", "scaled")  # they multiply MXFP8 activations as they are
HOPPER_DESIGNS = ("ring", "stream")  # one kernel, with K split by tile or over the whole GPU

_SMALLEST_BUCKET = 8


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most that one block may use


@dataclass(frozen=True, order=True)
class Shape:
    """out[m, n] = x[m, k] @ weight[n, k]^T"""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"M={self.m} N={self.n} K={self.k}"

    def bucket(self) -> "Shape":
        """The shape whose tile this one shares: M rounds up to a power of two, and to at least 8."""
        return Shape(max(_SMALLEST_BUCKET, 1 << (self.m - 1).bit_length()), self.n, self.k)

    @property
    def word(self) -> int:
        """Scale blocks in one step along K: as many as every row's scales can be loaded as aligned words."""
        return next(blocks for blocks in (4, 2, 1) if self.k % (32 * blocks) == 0)

    @property
    def steps(self) -> int:
        return self.k // (32 * self.word)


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
        return (
            f"{self.design} {self.block_m}x{self.block_n} u{self.unroll} "
            f"k{self.split_k} w{self.warps} s{self.stages}"
        )

    def blocks(self, shape: Shape) -> tuple[int, int]:
        return -(-shape.m // self.block_m), -(-shape.n // self.block_n)

    def programs(self, shape: Shape, gpu: Gpu) -> int:
        """For each block of rows."""
        rows, columns = self.blocks(shape)
        if self.design != "stream":
            return columns * self.split_k
        return max(1, min(gpu.multiprocessors // rows, columns * shape.steps // self.unroll))
