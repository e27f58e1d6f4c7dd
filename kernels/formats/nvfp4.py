"""NVFP4: E2M1 elements, an E4M3 scale for every 16 along a row, and a float32 one for the tensor."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from servetune.kernels.formats.mxfp8 import decode_elements
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

BLOCK = 16
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_LARGEST_SCALE = 448
_BLOCKS_PER_PROGRAM = 128


@dataclass(frozen=True)
class Nvfp4:
    """A matrix in the layout that checkpoints use."""

    codes: torch.Tensor  # uint8 [rows, K / 2]; the even element is the low half of its byte
    scales: torch.Tensor  # uint8 [rows, K / 16]: E4M3 bytes
    row_scales: torch.Tensor  # float32 [rows]; fused tensors each keep their own scale

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), 2 * self.codes.shape[1]))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.row_scales.nbytes


def quantize(x: torch.Tensor, largest: torch.Tensor | None = None) -> Nvfp4:
    """ModelOpt's rule: the largest block gets the scale 448, and each block's largest element is about 6.

    If `x` is a shard, `largest` is the whole tensor's largest magnitude.
    """
    blocks = x.float().view(len(x), -1, BLOCK)
    amax = blocks.abs().amax(-1)
    largest = amax.max() if largest is None else largest.float()
    tensor_scale = (largest / (_MAGNITUDES[-1] * _LARGEST_SCALE)).clamp(min=torch.finfo().tiny)
    scales = (amax / _MAGNITUDES[-1] / tensor_scale).clamp(2**-9, _LARGEST_SCALE).to(torch.float8_e4m3fn)
    scaled = (blocks / (scales.float() * tensor_scale)[..., None]).view(x.shape)
    size = scaled.abs()
    # The steps are 0.5 up to 2, 1 up to 4, and then 2. Rounding sends a tie to the even code.
    codes = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round_()
    codes = codes.clamp_(max=7).to(torch.uint8) | (scaled.signbit().to(torch.uint8) << 3)
    return Nvfp4(codes[:, ::2] | (codes[:, 1::2] << 4), scales.view(torch.uint8), tensor_scale.repeat(len(x)))


def widen(matrix: Nvfp4, dtype: torch.dtype, row_scales: bool = True) -> torch.Tensor:
    """The values of `matrix`. Without the row scales, bfloat16 holds them exactly."""
    return (widen_triton if matrix.codes.is_cuda else widen_reference)(matrix, dtype, row_scales)


def widen_reference(matrix: Nvfp4, dtype: torch.dtype, row_scales: bool = True) -> torch.Tensor:
    pairs = _pair_values(matrix.codes.device).index_select(0, matrix.codes.flatten().int())
    scales = matrix.scales.view(torch.float8_e4m3fn).float()
    scales = scales * matrix.row_scales[:, None] if row_scales else scales
    return pairs.view(*scales.shape, BLOCK).mul_(scales[..., None]).view(matrix.shape).to(dtype)


@cache
def _pair_values(device: torch.device) -> torch.Tensor:
    values = torch.tensor(_MAGNITUDES)
    signed = torch.cat([values, -values])
    return torch.cartesian_prod(signed, signed).flip(1).to(device)


def widen_triton(matrix: Nvfp4, dtype: torch.dtype, row_scales: bool = True) -> torch.Tensor:
    out, blocks = matrix.codes.new_empty(matrix.shape, dtype=dtype), matrix.scales.numel()
    _widen_nvfp4_kernel[(triton.cdiv(blocks, _BLOCKS_PER_PROGRAM),)](
        *(matrix.codes, matrix.scales, matrix.row_scales if row_scales else None, out),
        *(blocks, matrix.scales.shape[1], _BLOCKS_PER_PROGRAM),
        **chaining(out.device),
    )
    return out


@triton.jit
def decode_nibbles(codes: tl.tensor) -> tl.tensor:
    """The low four bits, E2M1, as float32. In a wider float the same fields read 2^126 too small."""
    codes = codes.to(tl.int32)
    return (((codes & 8) << 28) | ((codes & 7) << 22)).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit(do_not_specialize=["blocks"])
def _widen_nvfp4_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    blocks: int,
    blocks_in_a_row: int,
    COUNT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_earlier_kernels(CHAINED)
    block = (tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT))[:, None]
    pairs = tl.load(codes + block * 8 + tl.arange(0, 8)[None, :], mask=block < blocks, other=0)
    scale = decode_elements(tl.load(scales + block, mask=block < blocks, other=0))
    if row_scales is not None:
        scale *= tl.load(row_scales + block // blocks_in_a_row, mask=block < blocks, other=0.0)
    values = tl.interleave(decode_nibbles(pairs) * scale, decode_nibbles(pairs >> 4) * scale)
    tl.store(out + block * 16 + tl.arange(0, 16)[None, :], values, mask=block < blocks)
