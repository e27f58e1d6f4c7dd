"""Which MXFP8 GEMM tiles are legal for a shape on a GPU, and which to use untuned. No torch here."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

Activations = Literal["bf16", "mxfp8"]
Design = Literal["widen", "skinny", "diagonal"]

_SMALLEST_BUCKET = 8
_MAX_ACCUMULATORS_PER_THREAD = 128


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


def legal_tiles(shape: Shape, activations: Activations, gpu: Gpu) -> list[Tile]:
    """The tiles worth trying, the default first. Each is right at every M; they are sized for this one."""
    rows = min(shape.bucket().m, 256)
    heights: list[tuple[Design, int]] = [("widen", rows)] if rows > 16 else []
    if rows >= 128:
        heights.append(("widen", rows // 2))
    if rows <= 32:
        heights += [("skinny", rows), ("diagonal", rows)]
    if shape.m <= 4:
        heights.append(("diagonal", 4))
    tiles = (
        Tile(design, block_m, block_n, unroll, split_k, warps, stages)
        for (design, block_m), (block_n, warps), unroll, split_k, stages in itertools.product(
            heights,
            ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8)),
            (1, 2, 3, 4),
            (1, 2, 3, 4, 6, 8),
            (2, 3, 4, 5, 6),
        )
    )
    default = default_tile(shape, gpu)
    return [default] + [
        tile
        for tile in tiles
        if tile != default and not objection(tile, shape, activations, gpu) and _occupies(tile, shape, gpu)
    ]


def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    """A rule that needs no measurement: split K until every multiprocessor is as full as it can be."""
    block_m = min(shape.bucket().m, 128 if gpu.shared_bytes > 128 << 10 else 64)
    design: Design = "skinny" if block_m <= 16 else "widen"
    block_n, warps, resident = (64, 4, 3) if block_m <= 64 else (128, 8, 1)
    unsplit = Tile(design, block_m, block_n, unroll=1, split_k=1, warps=warps, stages=3)
    split_k = resident * gpu.multiprocessors // math.prod(unsplit.blocks(shape.bucket()))
    return replace(unsplit, split_k=max(1, min(split_k, shape.k // 512, 8)))


def objection(tile: Tile, shape: Shape, activations: Activations, gpu: Gpu) -> str | None:
    """Why `tile` cannot run this shape, or None if it can."""
    if min(tile.unroll, tile.split_k, tile.stages) < 1:
        return "unroll, split_k and stages must be positive"
    sizes = ((tile.block_m, 4, 256), (tile.block_n, 16, 256), (tile.warps, 1, 16))
    if any(size.bit_count() != 1 or not low <= size <= high for size, low, high in sizes):
        return "block_m (4 to 256), block_n (16 to 256) and warps (1 to 16) must be powers of two"
    if tile.design == "diagonal" and activations != "mxfp8":
        return "the diagonal design needs MXFP8 activations"
    if tile.design == "diagonal" and gpu.capability < 89:
        return "the diagonal design needs FP8 tensor cores"
    if shape.steps % tile.unroll or shape.steps // tile.unroll < tile.split_k:
        return f"K has {shape.steps} steps, which this unroll and split_k do not share out"
    columns = tile.block_m * (shape.word if tile.design == "diagonal" else 1)
    if columns * tile.block_n > _MAX_ACCUMULATORS_PER_THREAD * 32 * tile.warps:
        return "its accumulators do not fit in registers"
    input_bytes = columns * (1 if tile.design == "diagonal" else 2)
    step_bytes = 32 * shape.word * (tile.block_n + input_bytes) + 4 * (tile.block_n + columns)
    widened_bytes = 2 * 32 * shape.word * tile.block_n if tile.design == "widen" else 0
    if step_bytes * tile.unroll * tile.stages + widened_bytes > gpu.shared_bytes:
        return "its pipeline does not fit in shared memory"
    return None


def _occupies(tile: Tile, shape: Shape, gpu: Gpu) -> bool:
    """Leaves out tiles that idle most of the GPU for no reason, or split K when it is full already."""
    rows, columns = tile.blocks(shape)
    programs = rows * columns * tile.split_k
    if tile.split_k > 1 and programs > 8 * gpu.multiprocessors:
        return False
    return programs >= gpu.multiprocessors * 2 // 3 or shape.n * shape.k < 8 << 20
