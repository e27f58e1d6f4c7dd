"""What a weight matrix offers in any of its formats."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch

from servetune.kernels.formats import fp8, mxfp8, nvfp4
from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.shapes.gemm import Format

Matrix = torch.Tensor | Fp8 | Mxfp8 | Nvfp4


def format_of(matrix: Matrix) -> Format:
    if isinstance(matrix, Fp8):
        return "fp8_block" if matrix.scaling.by_block else "fp8"
    return "mxfp8" if isinstance(matrix, Mxfp8) else "nvfp4" if isinstance(matrix, Nvfp4) else "bf16"


def widened(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(matrix, Fp8):
        return fp8.widen(matrix, dtype)
    if isinstance(matrix, Mxfp8):
        return mxfp8.widen(matrix, dtype)
    return nvfp4.widen(matrix, dtype) if isinstance(matrix, Nvfp4) else matrix.to(dtype)


def empty(rows: int, k: int, form: Format, dtype: torch.dtype, device: torch.device) -> Matrix:
    def of(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(rows, *shape, dtype=dtype, device=device)

    if form == "nvfp4":
        return Nvfp4(of(k // 2), of(k // nvfp4.BLOCK), of(dtype=torch.float32))
    if form == "mxfp8":
        return Mxfp8(of(k, dtype=torch.float8_e4m3fn), of(k // mxfp8.BLOCK))
    if form in ("fp8", "fp8_block"):
        scaling = Scaling(by_block=form == "fp8_block")
        return Fp8(of(k, dtype=torch.float8_e4m3fn), of(scaling.groups(k), dtype=torch.float32), scaling)
    return of(k, dtype=dtype)


def tensors_of(matrix: Matrix) -> list[torch.Tensor]:
    """Each has one row for each of the matrix's."""
    if isinstance(matrix, Fp8):
        return [matrix.elements, matrix.scales]
    return [matrix] if isinstance(matrix, torch.Tensor) else [getattr(matrix, f.name) for f in fields(matrix)]


def mapped(change: Callable[..., torch.Tensor], *matrices: Matrix) -> Matrix:
    """Applies `change` to the corresponding tensors of matrices that have one format."""
    changed: list[Any] = list(map(change, *map(tensors_of, matrices)))
    if scalings := [matrix.scaling for matrix in matrices if isinstance(matrix, Fp8)]:
        changed.append(fp8.shared_scaling(scalings))
    return changed[0] if isinstance(matrices[0], torch.Tensor) else type(matrices[0])(*changed)


def rows_of(matrix: Matrix, start: int, count: int) -> Matrix:
    return mapped(lambda tensor: tensor[start : start + count], matrix)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    return matrices[0] if len(matrices) == 1 else mapped(lambda *tensors: torch.cat(tensors), *matrices)
