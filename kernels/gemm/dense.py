"""x @ weight^T with MXFP8 weights: the reference, the native path and the tiled Triton launcher.

`activations` belongs to the model. With "mxfp8", x is rounded to MXFP8 first, on every path alike.
"""

from typing import Any

import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm import dense_kernels as gemm_designs
from servetune.kernels.gemm.hopper import gemm as hopper_gemm
from servetune.kernels.gemm.tiles import FP8_DESIGNS, HOPPER_DESIGNS, Tile
from servetune.kernels.launch.chaining import arrival_counters, chaining
from servetune.kernels.shapes.gemm import Activations, Shape

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def gemm_reference(x: torch.Tensor, weight: Mxfp8, activations: Activations) -> torch.Tensor:
    """The float64 product of the quantised operands."""
    if activations == "mxfp8":
        x = mxfp8.widen_reference(mxfp8.quantize_reference(x), torch.float64)
    return x.double() @ mxfp8.widen_reference(weight, torch.float64).T


def gemm_dense(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The vendor's GEMM."""
    if not x.is_cuda and len(x) <= 64:  # CPU libraries stream the left operand, and repack the right one
        return (weight @ x.T).T.contiguous()
    return torch.nn.functional.linear(x, weight)


def gemm_native(x: torch.Tensor, weight: Mxfp8, activations: Activations) -> torch.Tensor:
    """The vendor's GEMM, on weights that are widened for this one call."""
    if activations == "mxfp8":
        x = mxfp8.round_trip(x)
    return gemm_dense(x, mxfp8.widen(weight, x.dtype))


def gemm_triton(x: torch.Tensor, weight: Mxfp8, activations: Activations, tile: Tile) -> torch.Tensor:
    """Calls that split K share their arrival counters, so one device runs them on one stream at a time."""
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"x has K={x.shape[1]} and the weight has K={weight.shape[1]}")
    if tile.design in FP8_DESIGNS and activations != "mxfp8":
        raise ValueError(f"the {tile.design} design needs MXFP8 activations")
    out = x.new_empty(len(x), weight.shape[0])
    if tile.design in FP8_DESIGNS:
        _launch(mxfp8.quantize_triton(x), weight, out, tile)
    else:
        _launch(mxfp8.round_trip_triton(x) if activations == "mxfp8" else x.contiguous(), weight, out, tile)
    return out


def compile_tile(shape: Shape, tile: Tile, device: torch.device) -> None:
    """Only dtypes, alignment, K and N select a kernel, so one row of each operand will do."""
    x = torch.empty(1, shape.k, dtype=torch.bfloat16, device=device)
    row = Mxfp8(
        x.new_empty(1, shape.k, dtype=torch.float8_e4m3fn),
        x.new_empty(1, shape.k // mxfp8.BLOCK, dtype=torch.uint8),
    )
    _launch(row if tile.design in FP8_DESIGNS else x, row, x.new_empty(1, shape.n), tile, warmup=True)


def _launch(
    x: torch.Tensor | Mxfp8, weight: Mxfp8, out: torch.Tensor, tile: Tile, warmup: bool = False
) -> None:
    shape = Shape(out.shape[0], out.shape[1], weight.shape[1])
    if shape.steps % tile.unroll:
        raise ValueError(f"unroll {tile.unroll} does not divide the {shape.steps} steps of K={shape.k}")
    if isinstance(x, torch.Tensor) and tile.design in HOPPER_DESIGNS:
        hopper_gemm.launch(x, weight, out, tile, warmup)
        return
    word = torch.uint8 if tile.design == "scaled" else _WORD_DTYPES[shape.word]
    options = chaining(out.device)
    operands: tuple[Any, ...]
    if isinstance(x, Mxfp8):
        kernel = gemm_designs.scaled if tile.design == "scaled" else gemm_designs.diagonal
        operands = (x.elements, x.scales.view(word), weight.elements, weight.scales.view(word))
    else:
        kernel, options = gemm_designs.widen, options | {"SKINNY": tile.design == "skinny"}
        operands = (x, weight.codes, weight.scales.view(word))
    rows, columns = tile.blocks(shape)
    partials = arrivals = None
    if tile.split_k > 1:
        partials = out.new_empty(shape.m, tile.split_k, shape.n, dtype=torch.float32)
        arrivals = arrival_counters(rows * columns, out.device)
    kernel.run(
        *(*operands, out, partials, arrivals, shape.m, shape.n, shape.k),
        *(shape.word, tile.block_m, tile.block_n, tile.unroll, tile.split_k),
        grid=(rows, columns, tile.split_k),
        warmup=warmup,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **options,
    )
