"""The `vendor` design: the FP8 GEMM that torch calls, from cuBLAS or CUTLASS."""

import torch
from torch.nn.functional import pad

from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input


def product(x: Fp8Input, weight: Fp8) -> torch.Tensor:
    elements, scales, by_block = x.elements, x.scales, weight.scales.shape[1] > 1
    if by_block and (missing := -len(x) % 4):  # cuBLAS takes block scales only for whole fours of rows
        elements = pad(elements.view(torch.uint8), (0, 0, 0, missing)).view(elements.dtype)
        scales = pad(scales, (0, missing))
    return torch._scaled_mm(
        elements,
        weight.elements.T,
        scales.T if by_block else scales.view(-1, 1),
        _block_scales(weight) if by_block else weight.scales.view(1, -1),
        out_dtype=x.dtype,
        use_fast_accum=not by_block,
    )[: len(x)]


def _block_scales(weight: Fp8) -> torch.Tensor:
    """cuBLAS is faster with one scale for 128 rows, but misreads those unless they come in fours along K."""
    squares = None if weight.scales.shape[1] % 4 else weight.scales_of_squares
    return weight.scales.T.contiguous() if squares is None else squares.T
