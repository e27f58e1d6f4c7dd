"""Which GEMM tiles are legal for a shape on a GPU, and which to use untuned. No torch here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Protocol

from servetune.kernels.gemm import grouped_rules
from servetune.kernels.gemm.fp8 import rules as fp8_rules
from servetune.kernels.gemm.hopper.rules import MOST_SPLITS, ring_needs, ring_tiles
from servetune.kernels.gemm.tiles import FP8_DESIGNS, HOPPER_DESIGNS, Design, Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Activations, Shape

_MAX_ACCUMULATORS_PER_THREAD = 128
# Below this many weights a GEMM is mostly latency, and the rules about filling the GPU do not apply.
_SMALL_WEIGHT = 8 << 20


class _Rules(Protocol):
    def default_tile(self, shape: Shape, gpu: Gpu) -> Tile: ...
    def candidates(self, shape: Shape, gpu: Gpu) -> Iterator[Tile]: ...
    def unmet_need(self, tile: Tile, shape: Shape, gpu: Gpu) -> str | None: ...
    def shared_bytes(self, tile: Tile, shape: Shape) -> int: ...


def legal_tiles(shape: Shape, activations: Activations, gpu: Gpu) -> list[Tile]:
    """The tiles worth trying, the default first. Each is right at every M; they are sized for this one."""
    rules = _other_rules(shape)
    others = (
        rules.candidates(shape.bucket(), gpu)
        if rules
        else [*_hopper_tiles(shape, gpu), *_portable_tiles(shape, gpu)]
    )
    tiles = dict.fromkeys([default_tile(shape, gpu), *others])
    return [tile for tile in tiles if not why_illegal(tile, shape, activations, gpu)]


@cache
def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    """A rule that needs no measurement."""
    shape = shape.bucket()
    if rules := _other_rules(shape):
        return rules.default_tile(shape, gpu)
    return _hopper_default(shape, gpu) if _suits_hopper_designs(shape, gpu) else _portable_default(shape, gpu)


def why_illegal(tile: Tile, shape: Shape, activations: Activations, gpu: Gpu) -> str | None:
    """Why `tile` cannot run this shape, or None if it can."""
    if min(tile.unroll, tile.split_k, tile.stages) < 1:
        return "unroll, split_k and stages must be positive"
    sizes = ((tile.block_m, 4, 256), (tile.block_n, 16, 256), (tile.warps, 1, 16))
    if any(size.bit_count() != 1 or not low <= size <= high for size, low, high in sizes):
        return "block_m (4 to 256), block_n (16 to 256) and warps (1 to 16) must be powers of two"
    if tile.design in FP8_DESIGNS and activations != "mxfp8":
        return f"the {tile.design} design needs MXFP8 activations"
    rules = _other_rules(shape)
    if need := (rules.unmet_need if rules else _unmet_need)(tile, shape, gpu):
        return f"the {tile.design} design needs {need}"
    if shape.steps % tile.unroll or shape.steps // tile.unroll < tile.split_k:
        return f"K has {shape.steps} steps, which this unroll and split_k do not share out"
    if _columns(tile, shape) * tile.block_n > _MAX_ACCUMULATORS_PER_THREAD * 32 * tile.warps:
        return "its accumulators do not fit in registers"
    if shared_bytes(tile, shape) > gpu.shared_bytes:
        return "its pipeline does not fit in shared memory"
    return None


def shared_bytes(tile: Tile, shape: Shape) -> int:
    """About what the kernel takes, and no less."""
    if rules := _other_rules(shape):
        return rules.shared_bytes(tile, shape)
    columns = _columns(tile, shape)
    input_bytes = columns * (1 if tile.design in FP8_DESIGNS else 2)
    step_bytes = 32 * shape.word * (tile.block_n + input_bytes) + 4 * tile.block_n
    if tile.design in HOPPER_DESIGNS:
        return step_bytes * tile.unroll * tile.stages + 32 * tile.block_n + 512
    widened_bytes = 2 * 32 * shape.word * tile.block_n if tile.design == "widen" else 0
    return (step_bytes + 4 * columns) * tile.unroll * tile.stages + widened_bytes


def _other_rules(shape: Shape) -> _Rules | None:
    """None for an MXFP8 linear layer, whose rules are below."""
    return fp8_rules if shape.is_fp8 else grouped_rules if shape.is_grouped else None


def _columns(tile: Tile, shape: Shape) -> int:
    return tile.block_m * (shape.word if tile.design == "diagonal" else 1)


def _unmet_need(tile: Tile, shape: Shape, gpu: Gpu) -> str | None:
    needs = {
        "experts or NVFP4 weights": tile.design != "direct",
        "FP8 weights": tile.design not in ("plain", "vendor"),
    }
    if tile.design == "diagonal":
        needs = {"FP8 tensor cores": gpu.capability >= 89}
    elif tile.design == "scaled":
        needs = {
            "a Blackwell GPU, and K divisible by 128": gpu.capability >= 100 and shape.word == 4,
            "a block of at least 16x128": tile.block_m >= 16 and tile.block_n >= 128,
            "an unroll that is a power of two": tile.unroll.bit_count() == 1,
        }
    elif tile.design in HOPPER_DESIGNS:
        needs = {
            "a Hopper GPU, and K divisible by 128": _suits_hopper_designs(shape, gpu),
            **ring_needs(tile, 128),
        }
    return next((need for need, met in needs.items() if not met), None)


def _suits_hopper_designs(shape: Shape, gpu: Gpu) -> bool:
    return gpu.capability == 90 and shape.word == 4


def _hopper_default(shape: Shape, gpu: Gpu) -> Tile:
    """Splits K by tile if that keeps enough multiprocessors busy, which takes more of them at a large M."""
    block_m = min(shape.m, 128)
    unroll = 2 if shape.steps % 2 == 0 and block_m <= 64 else 1
    block_n = 64 if block_m == 64 else 128
    unsplit = Tile("ring", block_m, block_n, unroll, 1, warps=block_n // 16, stages=4)
    tiles = math.prod(unsplit.blocks(shape))
    room = gpu.multiprocessors // tiles
    split_k = max(1, min(room, shape.k // 512, MOST_SPLITS))
    enough = gpu.multiprocessors * (0.5 if block_m <= 32 else 0.9)
    uneven = tiles < 4 * gpu.multiprocessors if room == 0 else split_k == room and tiles * room < enough
    return replace(unsplit, design="stream") if uneven else replace(unsplit, split_k=split_k)


def _hopper_tiles(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    rows = min(shape.bucket().m, 128)
    heights = (rows, rows // 2, rows // 4) if rows == 128 else (rows, rows // 2)
    return ring_tiles(heights, lambda tile: shared_bytes(tile, shape), gpu)


def _portable_default(shape: Shape, gpu: Gpu) -> Tile:
    """Splits K until every multiprocessor is as full as it can be."""
    block_m = min(shape.m, 128 if gpu.shared_bytes > 192 << 10 else 64)
    design: Design = "skinny" if block_m <= 16 else "widen"
    block_n, warps, resident = (64, 4, 3) if block_m <= 64 else (128, 8, 1)
    unsplit = Tile(design, block_m, block_n, unroll=1, split_k=1, warps=warps, stages=3)
    split_k = resident * gpu.multiprocessors // math.prod(unsplit.blocks(shape))
    return replace(unsplit, split_k=max(1, min(split_k, shape.k // 512, MOST_SPLITS)))


def _portable_tiles(shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    small = shape.n * shape.k < _SMALL_WEIGHT
    if _suits_hopper_designs(shape, gpu) and not small:
        return  # they measure slower there at every M
    rows = min(shape.bucket().m, 256)
    heights: list[tuple[Design, int]] = [("scaled", max(rows, 16))]
    if rows > 16:
        heights.append(("widen", rows))
    if rows >= 128:
        heights.append(("widen", rows // 2))
    if rows <= 32:
        heights += [("skinny", rows), ("diagonal", rows)]
    if shape.m <= 4:
        heights.append(("diagonal", 4))
    for (design, block_m), (block_n, warps), unroll, split_k, stages in itertools.product(
        heights,
        ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8)),
        (1, 2, 3, 4),
        (1, 2, 3, 4, 6, 8),
        range(2, 7),
    ):
        tile = Tile(design, block_m, block_n, unroll, split_k, warps, stages)
        programs = math.prod(tile.blocks(shape)) * split_k
        split_for_nothing = split_k > 1 and programs > 8 * gpu.multiprocessors
        if not split_for_nothing and (small or 3 * programs >= 2 * gpu.multiprocessors):
            yield tile
