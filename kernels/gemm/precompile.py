"""Compiling many tiles at once."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from servetune.kernels.gemm import dense as gemm
from servetune.kernels.gemm import grouped
from servetune.kernels.gemm.fp8 import launch as fp8
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape


def precompile(tiles: Iterable[tuple[Shape, Tile]], device: torch.device) -> None:
    """Compiles bf16 kernels on all cores. A tile that does not compile raises when it is first launched."""
    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        for shape, tile in tiles:
            (fp8 if shape.is_fp8 else grouped if shape.is_grouped else gemm).compile_tile(shape, tile, device)
