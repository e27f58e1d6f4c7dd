"""Which tiles the grouped GEMM can take for a shape on a GPU, and which to use untuned. No torch here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from servetune.kernels.gemm.tiles import Design, Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape

FLOAT32_TILE = Tile("skinny", 16, 32, unroll=1, split_k=1, warps=4, stages=2)  # for checks, not for speed

_MOST_SPLITS = 8
_MOST_DIRECT_BYTES = 512  # of a row, that a thread's registers hold at once


def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    rows = rows_for_an_expert(shape)
    columns = 128 if gpu.shared_bytes > 192 << 10 else 64
    if rows <= 16 and shape.weights == "nvfp4" and _suits_direct(shape, gpu):
        unroll = next(steps for steps in (4, 3, 2, 1) if shape.steps % steps == 0)
        tile, wanted = Tile("direct", rows, 64, unroll, 1, warps=4, stages=1), 8
    elif rows <= 16:
        tile, wanted = Tile("skinny", 16, 64, 1, 1, warps=4, stages=4), 6
    else:
        tile, wanted = Tile("widen", min(rows, columns), columns, 1, 1, warps=columns // 16, stages=3), 1
    split_k = wanted * gpu.multiprocessors // math.prod(tile.blocks(shape))
    return replace(tile, split_k=max(1, min(split_k, shape.k // 512, _MOST_SPLITS)))


def candidates(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    rows = rows_for_an_expert(shape)
    heights = [height for height in (rows // 2, rows, 2 * rows) if 8 <= height <= 128]
    designs: tuple[Design, ...] = ("direct", "skinny", "widen")
    for design, block_m, (block_n, warps), unroll, split_k, stages in itertools.product(
        designs,
        heights,
        ((32, 2), (64, 2), (64, 4), (128, 4), (128, 8), (256, 8)),
        (1, 2, 3, 4, 6, 8),
        (1, 2, 4, 8),
        (1, 3, 4, 5),
    ):
        tile = Tile(design, block_m, block_n, unroll, split_k, warps, stages)
        if design != "direct" and (stages == 1 or unroll > 2 or block_m < 16):
            continue
        # On NVFP4, `skinny` passes the widened weights through shared memory, and takes twice as long.
        outclassed = (design, shape.weights) == ("skinny", "nvfp4") and _suits_direct(shape, gpu)
        split_for_nothing = split_k > 1 and math.prod(tile.blocks(shape)) * split_k > 32 * gpu.multiprocessors
        if not (outclassed or split_for_nothing or (design == "skinny" and block_m > 32)):
            yield tile


def unmet_need(tile: Tile, shape: Shape, gpu: Gpu) -> str | None:
    needs = {"other weights than these": tile.design in ("direct", "skinny", "widen")}
    if tile.design == "direct":
        step_bytes = 64 if shape.weights == "nvfp4" else 128
        needs |= {
            "a Hopper GPU, quantised weights, and K divisible by 128": _suits_direct(shape, gpu),
            "block_m 8 or 16, and one stage": tile.block_m in (8, 16) and tile.stages == 1,
            "16 or 32 of block_n for each warp": tile.block_n in (16 * tile.warps, 32 * tile.warps),
            "a smaller unroll": tile.unroll * step_bytes * tile.block_n
            <= _MOST_DIRECT_BYTES * 16 * tile.warps,
        }
    return next((need for need, met in needs.items() if not met), None)


def shared_bytes(tile: Tile, shape: Shape) -> int:
    """About what the kernel takes, and no less."""
    if tile.design == "direct":
        return 1024
    step = 32 * shape.word
    weights = step * tile.block_n * shape.matrix_bytes // (shape.n * shape.k)
    widened = 0 if shape.weights == "bf16" else 2 * step * tile.block_n
    return (weights + 2 * step * tile.block_m) * tile.unroll * tile.stages + widened


def rows_for_an_expert(shape: Shape) -> int:
    """Room for twice an expert's even share, since routing is uneven. Past 64, padding costs more."""
    share = shape.pairs / max(shape.experts, 1)
    wanted = math.ceil(max(min(2 * share, 64), share) if shape.experts else share)
    return min(max(8, 1 << (wanted - 1).bit_length()), 128)


def _suits_direct(shape: Shape, gpu: Gpu) -> bool:
    return gpu.capability == 90 and shape.word == 4
