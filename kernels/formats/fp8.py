"""FP8 weights: E4M3 elements, with a float32 scale for each row or for each 128 along a row.

A checkpoint's scale for a whole tensor or a block of rows is repeated for each row, which loses nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from servetune.kernels.formats.mxfp8 import element_values

BLOCK = 128
LARGEST = 448.0
LEAST_PEAK = 2.0**-60  # keeps the scale of zeros above zero
_SCALES_TRIED = 8


@dataclass(frozen=True)
class Scaling:
    """How a layer's input is scaled on its way to FP8. By default, each token has one scale of its own."""

    by_block: bool = False  # a scale for each 128 values of a token, as the weights then have
    fixed: float | None = None  # one that was calibrated, for every token

    def groups(self, k: int) -> int:
        return -(-k // BLOCK) if self.by_block else 1


def shared_scaling(scalings: Iterable[Scaling]) -> Scaling:
    """For layers that read one input. As in vLLM, the largest fixed scale serves all, so that none clips."""
    return max(scalings, key=lambda scaling: scaling.fixed or float("inf"))


@dataclass(frozen=True)
class Fp8:
    elements: torch.Tensor  # float8_e4m3fn [rows, K]
    scales: torch.Tensor  # float32 [rows, groups]
    scaling: Scaling

    def __post_init__(self) -> None:
        if (self.elements.dtype, self.scales.dtype) != (torch.float8_e4m3fn, torch.float32):
            raise ValueError("FP8 needs float8_e4m3fn elements and float32 scales")
        rows, k = self.elements.shape
        if self.scales.shape != (rows, self.scaling.groups(k)):
            raise ValueError(f"{tuple(self.scales.shape)} scales do not fit {(rows, k)}")
        if not (self.elements.is_contiguous() and self.scales.is_contiguous()):
            raise ValueError("FP8 elements and scales must be contiguous")

    @property
    def shape(self) -> torch.Size:
        return self.elements.shape

    @property
    def nbytes(self) -> int:
        return self.elements.nbytes + self.scales.nbytes

    @cached_property
    def scales_of_squares(self) -> torch.Tensor | None:
        """[rows / 128, groups], if each 128 rows share their scales. A shard may start inside a block."""
        squares = self.scales[::BLOCK].contiguous()
        return squares if torch.equal(squares.repeat_interleave(BLOCK, 0), self.scales) else None


def quantize(weight: torch.Tensor, scaling: Scaling, rows_per_scale: int = 1) -> Fp8:
    scales = scales_for(weight, scaling.by_block)
    if rows_per_scale > 1:
        padded = torch.nn.functional.pad(scales, (0, 0, 0, -len(scales) % rows_per_scale))
        scales = (
            padded.unflatten(0, (-1, rows_per_scale))
            .amax(1)
            .repeat_interleave(rows_per_scale, 0)[: len(scales)]
        )
    return Fp8(encode(weight, scales), scales, scaling)


def quantize_closely(weight: torch.Tensor) -> Fp8:
    """Each row takes the scale that rounds it with the least squared error, of some that clip nothing.

    Doubling a scale only changes exponents, so the ones that are tried lie within a factor of two.
    """
    wide, least = weight.float(), scales_for(weight, by_block=False)
    tried = torch.cat([least * 2 ** (step / _SCALES_TRIED) for step in range(_SCALES_TRIED)], dim=1)
    errors = [
        decode(encode(wide, scales), scales, torch.float32).sub_(wide).norm(dim=1)
        for scales in tried.split(1, dim=1)
    ]
    best = tried.gather(1, torch.stack(errors, dim=1).argmin(1, keepdim=True))
    return Fp8(encode(wide, best), best, Scaling())


def widen(matrix: Fp8, dtype: torch.dtype) -> torch.Tensor:
    return decode(matrix.elements, matrix.scales, dtype)


def columns_of(matrix: Fp8, start: int, count: int) -> Fp8:
    scales = scales_of_columns(matrix.scales, matrix.scaling, start, count)
    return Fp8(matrix.elements.narrow(1, start, count).contiguous(), scales.contiguous(), matrix.scaling)


def scales_of_columns(scales: torch.Tensor, scaling: Scaling, start: int, count: int) -> torch.Tensor:
    """With block scales, `start` must be that of a block."""
    return scales.narrow(1, start // BLOCK if scaling.by_block else 0, scaling.groups(count))


def scales_for(x: torch.Tensor, by_block: bool) -> torch.Tensor:
    """[rows, groups]. Each maps its group's largest value to the largest of E4M3."""
    sizes = x.abs()
    if by_block:
        sizes = torch.nn.functional.pad(sizes, (0, -x.shape[1] % BLOCK))
    peaks = sizes.unflatten(1, (-1, BLOCK if by_block else x.shape[1])).amax(2)
    return peaks.float().clamp(min=LEAST_PEAK) * (1 / LARGEST)


def encode(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scaled = x.float() * _spread(scales.reciprocal(), x.shape[1])
    return scaled.clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def decode(elements: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = element_values(elements).to(torch.promote_types(dtype, torch.float32))
    return values.mul_(_spread(scales, elements.shape[1])).to(dtype)


def _spread(scales: torch.Tensor, k: int) -> torch.Tensor:
    return scales if scales.shape[1] == 1 else scales.repeat_interleave(BLOCK, 1)[:, :k]
