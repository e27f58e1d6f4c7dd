"""The tile rules that the MXFP8 and FP8 rings share. No torch here."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from servetune.kernels.gemm.tiles import Design, Tile
from servetune.kernels.launch.gpu import Gpu

MOST_SPLITS = 8


def ring_tiles(heights: Iterable[int], shared_bytes: Callable[[Tile], int], gpu: Gpu) -> Iterator[Tile]:
    """Each takes over half the shared memory. Chained launches could put two smaller ones on one
    multiprocessor, and then a tile's time would depend on the kernel before it."""
    splits: list[tuple[Design, int]] = [("stream", 1), *(("ring", k) for k in range(1, MOST_SPLITS + 1))]
    for (design, split_k), block_m, block_n, unroll, stages in itertools.product(
        splits, heights, (64, 128), (1, 2, 3, 4), range(2, 21)
    ):
        tile = Tile(design, block_m, block_n, unroll, split_k, block_n // 16, stages)
        if 2 * shared_bytes(tile) > gpu.shared_bytes + 8192:
            yield tile


def ring_needs(tile: Tile, most_rows: int) -> dict[str, bool]:
    """Each need, and whether the tile meets it."""
    fits = 8 <= tile.block_m <= most_rows and tile.stages >= 2
    return {
        f"block_m from 8 to {most_rows}, and two stages or more": fits,
        "block_n 64 with 4 warps, or 128 with 8": (tile.block_n, tile.warps) in ((64, 4), (128, 8)),
        "split_k 1": tile.design == "ring" or tile.split_k == 1,
    }
