"""Which tiles the FP8 GEMM can take for a shape on a GPU, and which to use untuned. No torch here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from servetune.kernels.gemm.grouped_rules import rows_for_an_expert
from servetune.kernels.gemm.hopper.rules import MOST_SPLITS, ring_needs, ring_tiles
from servetune.kernels.gemm.tiles import HOPPER_DESIGNS, Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape

VENDOR_TILE = Tile("vendor", 128, 128, unroll=1, split_k=1, warps=8, stages=1)  # it chooses its own sizes

_DEEP_RING_BYTES = 200 << 10


def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    by_rows = shape.weights == "fp8" and _suits_ring(shape, gpu)
    fills_gpu = math.prod(VENDOR_TILE.blocks(shape)) > gpu.multiprocessors
    if shape.m > 128 and vendor_can_run(shape, gpu) and (fills_gpu or not by_rows):
        return VENDOR_TILE
    if _suits_ring(shape, gpu) and shape.m <= 64:
        return _narrow_ring(shape, gpu)
    if _suits_ring(shape, gpu):
        tile, wanted = Tile("ring", 128, 128, 1, 1, warps=8, stages=6), 1
    else:
        block_m = min(max(rows_for_an_expert(shape), 16), 128 if gpu.shared_bytes > 192 << 10 else 64)
        block_n = 64 if block_m <= 32 else 128
        tile, wanted = Tile("plain", block_m, block_n, 1, 1, block_n // 16, 3), 6 if block_m <= 32 else 1
    room = wanted * gpu.multiprocessors // math.prod(tile.blocks(shape))
    if tile.design == "ring" and not room:
        return replace(tile, design="stream")
    return replace(tile, split_k=max(1, min(room, shape.k // 512, MOST_SPLITS)))


def candidates(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    yield VENDOR_TILE
    yield from _ring_tiles(shape, gpu) if _suits_ring(shape, gpu) else _plain_tiles(shape, gpu)


def unmet_need(tile: Tile, shape: Shape, gpu: Gpu) -> str | None:
    needs = {"other weights than these": False}
    if tile.design == "vendor":
        needs = {"a linear layer whose sizes and scales cuBLAS takes on this GPU": vendor_can_run(shape, gpu)}
    elif tile.design == "plain":
        needs = {"a block_m of 16 or more, and unroll 1": tile.block_m >= 16 and tile.unroll == 1}
    elif tile.design in HOPPER_DESIGNS:
        needs = {
            "a linear layer on a Hopper GPU, and K divisible by 128": _suits_ring(shape, gpu),
            **ring_needs(tile, _most_ring_rows(shape)),
        }
    return next((need for need, met in needs.items() if not met), None)


def shared_bytes(tile: Tile, shape: Shape) -> int:
    """About what the kernel takes, and no less."""
    step_bytes = 128 * (tile.block_m + tile.block_n)
    if tile.design in HOPPER_DESIGNS:
        scale_bytes = step_bytes // 32 if shape.weights == "fp8_block" else 0
        return (step_bytes + scale_bytes) * tile.unroll * tile.stages + 32 * tile.block_n + 512
    return step_bytes * (tile.stages + 1)  # with room for operands that are widened


def vendor_can_run(shape: Shape, gpu: Gpu) -> bool:
    if shape.experts or shape.n % 16 or shape.k % 16:
        return False
    if shape.weights == "fp8_block":
        return gpu.capability == 90 and shape.k % 128 == 0
    return gpu.capability >= 89


def _suits_ring(shape: Shape, gpu: Gpu) -> bool:
    return gpu.capability == 90 and shape.k % 128 == 0 and not shape.experts


def _narrow_ring(shape: Shape, gpu: Gpu) -> Tile:
    """With deep rings, half the multiprocessors keep the memory busy, so K is split only to reach that."""
    unroll = 1 if shape.steps % 2 else 2
    stages = min(_DEEP_RING_BYTES // (128 * unroll * (shape.m + 64)), 16)
    tile = Tile("ring", shape.m, 64, unroll, 1, warps=4, stages=stages)
    programs = math.prod(tile.blocks(shape))
    if programs > gpu.multiprocessors:
        return replace(tile, design="stream")
    split_k = 3 * gpu.multiprocessors // (4 * programs)
    return replace(tile, split_k=max(1, min(split_k, shape.k // 512, MOST_SPLITS)))


def _most_ring_rows(shape: Shape) -> int:
    """Block scales take a second set of sums."""
    return 128 if shape.weights == "fp8_block" else 256


def _ring_tiles(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    rows = min(shape.m, _most_ring_rows(shape))
    return ring_tiles((rows, rows // 2), lambda tile: shared_bytes(tile, shape), gpu)


def _plain_tiles(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    rows = max(rows_for_an_expert(shape), 16)
    for block_m, (block_n, warps), split_k, stages in itertools.product(
        (rows // 2, rows, 2 * rows),
        ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8)),
        (1, 2, 4, 8),
        range(2, 7),
    ):
        tile = Tile("plain", block_m, block_n, 1, split_k, warps, stages)
        if split_k == 1 or math.prod(tile.blocks(shape)) * split_k <= 32 * gpu.multiprocessors:
            yield tile
