"""Holding a GEMM's result against its reference."""

import math
from functools import cache

import torch
from triton.errors import TritonError

from servetune.kernels.formats import mxfp8
from servetune.kernels.gemm.dense import gemm_reference, gemm_triton
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape

# Rounding the output to bf16 alone costs 1.7e-3.
TOLERANCE = 4e-3


class WrongResult(Exception):
    pass


def random_matrix(rows: int, k: int, device: torch.device) -> torch.Tensor:
    """bf16 values whose size varies from block to block, so that a misplaced scale shows."""
    blocks = torch.randn(rows, k // mxfp8.BLOCK, mxfp8.BLOCK, dtype=torch.bfloat16, device=device)
    return blocks.mul_(torch.randn_like(blocks[..., :1]).exp()).view(rows, k)


def checked_error(
    out: torch.Tensor, reference: torch.Tensor, tolerance: float = TOLERANCE, spread: float = 4
) -> float:
    """The relative error of `out`. Single elements count too, since a norm hides a few bad ones."""
    difference = out.double() - reference
    error = (difference.norm() / reference.norm()).item()
    allowed = spread * tolerance * (reference.abs() + reference.square().mean().sqrt())
    strays = int((~(difference.abs() <= allowed)).sum())
    if strays or not error < tolerance:
        raise WrongResult(f"relative error {error:.1e} (limit {tolerance:.0e}), {strays} elements far off")
    return error


def check_product(
    out: torch.Tensor, reference: torch.Tensor, shape: Shape, tolerance: float = TOLERANCE
) -> None:
    """Under row scales, all of K is summed in Hopper's FP8 tensor cores, which cut each sum to 14 bits.

    That error grows with K, and is far larger in the few elements whose sum is large on the way.
    """
    if shape.weights == "fp8":
        checked_error(out, reference, tolerance * max(math.sqrt(shape.k / 4096), 1), spread=16)
    else:
        checked_error(out, reference, tolerance)


@cache
def default_tiles_fault(gpu: Gpu, dtype: torch.dtype, device: torch.device) -> str | None:
    """What goes wrong with the default tiles on this GPU, for few rows or for many. None if nothing does."""
    weight = mxfp8.quantize(random_matrix(128, 1024, device))
    for rows in (8, 128):
        x, tile = random_matrix(rows, 1024, device).to(dtype), default_tile(Shape(rows, *weight.shape), gpu)
        try:
            checked_error(gemm_triton(x, weight, "bf16", tile), gemm_reference(x, weight, "bf16"))
        except (TritonError, WrongResult, RuntimeError) as error:  # a compiler pass fails with the last
            return f"{tile} failed on {gpu.name} with {type(error).__name__}: {error}"
    return None
