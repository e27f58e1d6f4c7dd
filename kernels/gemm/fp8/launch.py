"""x @ weight^T in FP8: the reference, the native path, and the launcher that takes a tile."""

import torch

from servetune.kernels.formats import fp8, matrix
from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.dense import gemm_dense
from servetune.kernels.gemm.fp8 import plain, ring, vendor
from servetune.kernels.gemm.fp8.rules import vendor_can_run
from servetune.kernels.gemm.grouped import grouped_reference
from servetune.kernels.gemm.tiles import HOPPER_DESIGNS, Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.shapes.gemm import Shape


def fp8_reference(
    x: Fp8Input, weight: Fp8, groups: Groups | None = None, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    """The product of the quantised operands, in `dtype`."""
    if groups:
        return grouped_reference(x.values(dtype), weight, groups)
    return gemm_dense(x.values(dtype), fp8.widen(weight, dtype))


def fp8_native(x: Fp8Input, weight: Fp8) -> torch.Tensor:
    """The vendor's FP8 GEMM, or else its float32 one on operands that are widened for this one call."""
    (n, k), device = weight.shape, x.elements.device
    shape = Shape(len(x), n, k, matrix.format_of(weight))
    if device.type == "cuda" and x.dtype == torch.bfloat16 and vendor_can_run(shape, describe_gpu(device)):
        return vendor.product(x, weight)
    return fp8_reference(x, weight, dtype=torch.float32).to(x.dtype)


def fp8_tiled(x: Fp8Input, weight: Fp8, groups: Groups | None, tile: Tile) -> torch.Tensor:
    """With groups, the rows of pairs that no group lists are left unset."""
    k, scale_count = weight.shape[1], weight.scales.shape[1]
    if (x.elements.shape[1], len(x.scales)) != (k, scale_count):
        raise ValueError(f"x must have K={k} and {scale_count} scales for each token, as the weight has")
    if tile.design == "vendor":
        return vendor.product(x, weight)
    return _launch(x, weight, len(weight.scales) // (len(groups.counts) if groups else 1), groups, tile)


def compile_tile(shape: Shape, tile: Tile, device: torch.device) -> None:
    """Only dtypes, alignment, K and N select a kernel, so one row of each operand will do."""
    row = matrix.empty(1, shape.k, shape.weights, torch.bfloat16, device)
    assert isinstance(row, Fp8)
    x = Fp8Input(row.elements, row.scales.T, torch.bfloat16)
    groups = Groups(*(torch.empty(size, dtype=torch.int32, device=device) for size in (shape.experts, 1)))
    if tile.design != "vendor":
        _launch(x, row, shape.n, groups if shape.experts else None, tile, warmup=True)


def _launch(
    x: Fp8Input, weight: Fp8, n: int, groups: Groups | None, tile: Tile, warmup: bool = False
) -> torch.Tensor:
    out = x.elements.new_empty(len(groups.order) if groups else len(x), n, dtype=x.dtype)
    if tile.design in HOPPER_DESIGNS:
        ring.launch(x, weight, out, tile, warmup)
    else:
        plain.launch(x, weight, out, groups, tile, warmup)
    return out
