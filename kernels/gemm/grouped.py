"""The grouped GEMM: each row of x times its own expert's matrix, in bf16, MXFP8 or NVFP4.

The experts' matrices are stacked by rows. With no groups there is one, which is an NVFP4 linear layer.
"""

from typing import Any

import torch
import triton

from servetune.kernels.formats.matrix import Matrix, empty, format_of, rows_of, widened
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.formats.nvfp4 import Nvfp4, widen
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.dense import gemm_dense
from servetune.kernels.gemm.grouped_kernel import grouped_gemm
from servetune.kernels.gemm.hopper.grouped import direct_gemm
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, chaining
from servetune.kernels.shapes.gemm import Shape

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def nvfp4_native(x: torch.Tensor, weight: Nvfp4) -> torch.Tensor:
    """The vendor's GEMM, on weights that are widened for this one call."""
    return gemm_dense(x, widen(weight, x.dtype, row_scales=False)).mul_(weight.row_scales)


def grouped_reference(x: torch.Tensor, weight: Matrix, groups: Groups) -> torch.Tensor:
    """[pairs, N] in x's dtype. x has a row for each pair, or for each token."""
    counts, pairs = groups.counts.tolist(), len(groups.order)
    n = weight.shape[0] // len(counts)
    out = x.new_zeros(pairs, n)
    for expert, own in enumerate(groups.order[: sum(counts)].split(counts)):
        if len(own):
            matrix = widened(rows_of(weight, expert * n, n), x.dtype)
            out[own] = gemm_dense(x[own // (pairs // len(x))], matrix)
    return out


def grouped_triton(x: torch.Tensor, weight: Matrix, groups: Groups | None, tile: Tile) -> torch.Tensor:
    """The rows of pairs that no group lists are left unset."""
    return _launch(x, weight, weight.shape[0] // (len(groups.counts) if groups else 1), groups, tile)


def compile_tile(shape: Shape, tile: Tile, device: torch.device) -> None:
    x = torch.empty(1, shape.k, dtype=torch.bfloat16, device=device)
    groups = Groups(*(x.new_empty(size, dtype=torch.int32) for size in (shape.experts, 1)))
    row = empty(1, shape.k, shape.weights, x.dtype, device)
    _launch(x, row, shape.n, groups if shape.experts else None, tile, warmup=True)


def _launch(
    x: torch.Tensor, weight: Matrix, n: int, groups: Groups | None, tile: Tile, warmup: bool = False
) -> torch.Tensor:
    experts, pairs = (len(groups.counts), len(groups.order)) if groups else (1, len(x))
    shape = Shape(pairs, n, weight.shape[1], format_of(weight))
    if x.shape[1] != shape.k or shape.steps % tile.unroll:
        raise ValueError(f"x has K={x.shape[1]}, and {tile} does not suit that or the weight's K={shape.k}")
    operands: tuple[Any, ...] = (weight, None, None)
    if isinstance(weight, Mxfp8):
        operands = weight.codes, weight.scales.view(_WORD_DTYPES[shape.word]), None
    elif isinstance(weight, Nvfp4):
        operands = weight.codes, weight.scales.view(_WORD_DTYPES[2 * shape.word]), weight.row_scales
    out = x.new_empty(pairs, shape.n)
    # Each expert with a pair may leave one block partly filled.
    blocks = (pairs + min(experts, pairs) * (tile.block_m - 1)) // tile.block_m
    columns = triton.cdiv(shape.n, tile.block_n)
    partials = arrivals = None
    if tile.split_k > 1:
        partials = out.new_empty(pairs, tile.split_k, shape.n, dtype=torch.float32)
        arrivals = arrival_counters(blocks * columns, out.device)
    kernel, options = grouped_gemm, {"WORD": shape.word, "SKINNY": tile.design == "skinny"}
    if tile.design == "direct":
        kernel, options, operands = direct_gemm, {}, (operands[0].view(torch.int32), *operands[1:])
    kernel.run(
        *(x.contiguous(), *operands, out, partials, arrivals),
        *((groups.counts, groups.order) if groups else (None, None)),
        *(pairs, pairs // len(x), shape.n, shape.k, experts, triton.next_power_of_2(experts)),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        UNROLL=tile.unroll,
        SPLIT=tile.split_k,
        grid=(columns, blocks, tile.split_k),
        warmup=warmup,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **options | chaining(out.device),
    )
    return out
