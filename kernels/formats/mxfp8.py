"""The MXFP8 format: E4M3 elements, and one E8M0 scale for every 32 along the last dimension.

Scales follow the round-up rule, 2^ceil(log2(amax / 448)), so nothing clips. A block of zeros gets
scale byte 0, and a block that holds an infinity or a NaN gets byte 255, which decodes to NaN.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

BLOCK = 32
_NAN_SCALE = 255
_BLOCKS_PER_PROGRAM = 64


@dataclass(frozen=True)
class Mxfp8:
    """A matrix in the layout that checkpoints use."""

    elements: torch.Tensor  # float8_e4m3fn [rows, K]
    scales: torch.Tensor  # uint8 [rows, K / 32]; byte b stands for 2^(b - 127)

    def __post_init__(self) -> None:
        if (self.elements.dtype, self.scales.dtype) != (torch.float8_e4m3fn, torch.uint8):
            raise ValueError("MXFP8 needs float8_e4m3fn elements and uint8 scales")
        rows, blocks = self.scales.shape
        if self.elements.shape != (rows, blocks * BLOCK):
            raise ValueError(f"{tuple(self.scales.shape)} scales do not fit {tuple(self.elements.shape)}")
        if not (self.elements.is_contiguous() and self.scales.is_contiguous()):
            raise ValueError("MXFP8 elements and scales must be contiguous")

    @property
    def shape(self) -> torch.Size:
        return self.elements.shape

    @property
    def nbytes(self) -> int:
        return self.elements.nbytes + self.scales.nbytes

    @property
    def codes(self) -> torch.Tensor:
        """The elements as bytes, which Triton loads on GPUs without an FP8 type too."""
        return self.elements.view(torch.uint8)


def quantize(x: torch.Tensor) -> Mxfp8:
    return quantize_triton(x) if x.is_cuda else quantize_reference(x)


def widen(matrix: Mxfp8, dtype: torch.dtype) -> torch.Tensor:
    """The values of `matrix`. bfloat16 holds them exactly, down to its own smallest subnormal."""
    return widen_triton(matrix, dtype) if matrix.scales.is_cuda else widen_reference(matrix, dtype)


def round_trip(x: torch.Tensor) -> torch.Tensor:
    """`x` rounded to MXFP8 values, in its own dtype."""
    return round_trip_triton(x) if x.is_cuda else widen_reference(quantize_reference(x), x.dtype)


def _scales_shape(x: torch.Tensor) -> tuple[int, int]:
    rows, k = x.shape
    if k % BLOCK:
        raise ValueError(f"MXFP8 needs K divisible by {BLOCK}, not {k}")
    return rows, k // BLOCK


def quantize_reference(x: torch.Tensor) -> Mxfp8:
    blocks = x.float().reshape(*_scales_shape(x), BLOCK)
    amax = blocks.abs().amax(-1)
    # amax = fraction * 2^exponent with the fraction in [0.5, 1), and 448 = 0.875 * 2^9.
    fraction, exponent = torch.frexp(amax)
    scales = torch.where(amax == 0, 0, exponent - 9 + (fraction > 0.875) + 127).clamp(min=0)
    scaled = blocks * torch.exp2(127.0 - scales)[..., None]
    finite = amax.isfinite()
    elements = torch.where(finite[..., None], scaled, 0.0).to(torch.float8_e4m3fn).view(x.shape)
    return Mxfp8(elements, torch.where(finite, scales, _NAN_SCALE).to(torch.uint8))


def widen_reference(matrix: Mxfp8, dtype: torch.dtype) -> torch.Tensor:
    values = element_values(matrix.elements)
    scales = matrix.scales.view(torch.float8_e8m0fnu).float()
    exact = values.to(torch.promote_types(dtype, torch.float32)).view(*scales.shape, BLOCK)
    return exact.mul_(scales[..., None]).view(matrix.shape).to(dtype)


def element_values(elements: torch.Tensor) -> torch.Tensor:
    """torch's own FP8 cast is not vectorised on the CPU; a table of byte pairs is several times faster."""
    pairs = elements.view(torch.uint16).flatten().int()
    return _pair_values(pairs.device).index_select(0, pairs).view(torch.float32).view(elements.shape)


@cache
def _pair_values(device: torch.device) -> torch.Tensor:
    """For each two bytes, the two float32 values that they stand for, as one 64-bit word."""
    every_pair = torch.arange(1 << 16).to(torch.uint16).view(torch.float8_e4m3fn)
    return every_pair.float().view(torch.int64).to(device)


def quantize_triton(x: torch.Tensor) -> Mxfp8:
    scales = x.new_empty(_scales_shape(x), dtype=torch.uint8)
    matrix = Mxfp8(x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales)
    _over_blocks(_quantize_kernel, scales.numel(), x.contiguous(), matrix.codes, scales)
    return matrix


def widen_triton(matrix: Mxfp8, dtype: torch.dtype) -> torch.Tensor:
    out = matrix.scales.new_empty(matrix.shape, dtype=dtype)
    _over_blocks(_widen_kernel, matrix.scales.numel(), matrix.codes, matrix.scales, out)
    return out


def round_trip_triton(x: torch.Tensor) -> torch.Tensor:
    rows, blocks = _scales_shape(x)
    out = x.new_empty(x.shape)
    _over_blocks(_round_trip_kernel, rows * blocks, x.contiguous(), out)
    return out


def _over_blocks(kernel: triton.JITFunction, blocks: int, *tensors: torch.Tensor) -> None:
    grid = (triton.cdiv(blocks, _BLOCKS_PER_PROGRAM),)
    kernel[grid](*tensors, blocks, _BLOCKS_PER_PROGRAM, **chaining(tensors[0].device))


@triton.jit
def decode_scales(scales: tl.tensor) -> tl.tensor:
    """Scale bytes as float32. Byte 0 is the subnormal 2^-127 and byte 255 is NaN: one bit makes both."""
    scales = scales.to(tl.int32)
    special = (scales == 0) | (scales == 255)
    return ((scales << 23) | tl.where(special, 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def decode_elements(codes: tl.tensor) -> tl.tensor:
    """E4M3 bytes as float32: the same fields in a wider float read 2^120 too small, subnormals included."""
    codes = codes.to(tl.int32)
    return (((codes & 0x80) << 24) | ((codes & 0x7F) << 20)).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def encode_elements(x: tl.tensor) -> tl.tensor:
    """The nearest E4M3 bytes, saturating. In integers, since not every target has a sound FP8 cast."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Adding 2^14 rounds to a multiple of 2^-9, E4M3's subnormal step, and leaves the count in the low bits.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    return tl.where(magnitude < 2.0**-6, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def _encode(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Element and scale bytes of [blocks, 32] values."""
    x = x.to(tl.float32)
    amax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    # The addend carries into the exponent exactly when the mantissa is above 448's 1.75.
    scales = tl.maximum(((amax + 0x1FFFFF) >> 23) - 8, 0)
    inverse = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    finite = amax < 0x7F800000
    return tl.where(finite[:, None], encode_elements(x * inverse[:, None]), 0), tl.where(finite, scales, 255)


@triton.jit
def rounded_if(WANTED: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """`round_trip` for a kernel that is about to store `x`, whose last dimension starts at a block."""
    if WANTED:
        codes, scales = _encode(x.reshape(x.numel // 32, 32))
        x = (decode_elements(codes) * decode_scales(scales)[:, None]).reshape(x.shape).to(x.dtype)
    return x


@triton.jit
def _blocks_of_program(
    blocks: int, COUNT: tl.constexpr, CHAINED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    await_earlier_kernels(CHAINED)
    block = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    return block, block[:, None] * 32 + tl.arange(0, 32)[None, :], block < blocks


@triton.jit(do_not_specialize=["blocks"])
def _quantize_kernel(
    x: tl.tensor,
    codes_out: tl.tensor,
    scales_out: tl.tensor,
    blocks: int,
    COUNT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    block, offsets, live = _blocks_of_program(blocks, COUNT, CHAINED)
    codes, scales = _encode(tl.load(x + offsets, mask=live[:, None], other=0.0))
    tl.store(codes_out + offsets, codes.to(tl.uint8), mask=live[:, None])
    tl.store(scales_out + block, scales.to(tl.uint8), mask=live)


@triton.jit(do_not_specialize=["blocks"])
def _widen_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    blocks: int,
    COUNT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    block, offsets, live = _blocks_of_program(blocks, COUNT, CHAINED)
    elements = decode_elements(tl.load(codes + offsets, mask=live[:, None], other=0))
    scale = decode_scales(tl.load(scales + block, mask=live, other=0))
    tl.store(out + offsets, elements * scale[:, None], mask=live[:, None])


@triton.jit(do_not_specialize=["blocks"])
def _round_trip_kernel(
    x: tl.tensor, out: tl.tensor, blocks: int, COUNT: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    _, offsets, live = _blocks_of_program(blocks, COUNT, CHAINED)
    values = tl.load(x + offsets, mask=live[:, None], other=0.0)
    tl.store(out + offsets, rounded_if(True, values), mask=live[:, None])
