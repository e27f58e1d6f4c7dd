"""An FP8 layer's input, quantised as that layer's `Scaling` says."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from servetune.kernels.formats import fp8
from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.formats.mxfp8 import encode_elements
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining
from servetune.kernels.launch.sizes import cdiv, next_power_of_2

_LEAST_PEAK, _LARGEST = tl.constexpr(fp8.LEAST_PEAK), tl.constexpr(fp8.LARGEST)
NO_TARGET = None, None, False  # follows a plain tensor, in place of the rest of `as_target`


@dataclass(frozen=True)
class Fp8Input:
    elements: torch.Tensor  # float8_e4m3fn [tokens, K]
    scales: torch.Tensor  # float32 [groups, tokens], as cuBLAS wants them
    dtype: torch.dtype  # that it had, and that its products have

    @classmethod
    def empty(cls, tokens: int, k: int, scaling: Scaling, like: torch.Tensor) -> "Fp8Input":
        elements = like.new_empty(tokens, k, dtype=torch.float8_e4m3fn)
        return cls(elements, like.new_empty(scaling.groups(k), tokens, dtype=torch.float32), like.dtype)

    def __len__(self) -> int:
        return len(self.elements)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        return fp8.decode(self.elements, self.scales.T, dtype)

    def as_target(self, scaling: Scaling) -> tuple[Any, ...]:
        """A kernel's arguments for `store_quantized`. Not every GPU has an FP8 type, so these are bytes."""
        return self.elements.view(torch.uint8), self.scales, scaling.fixed, scaling.by_block


def quantize_input(x: torch.Tensor, scaling: Scaling) -> Fp8Input:
    return (quantize_input_triton if x.is_cuda else quantize_input_reference)(x, scaling)


def quantize_input_reference(x: torch.Tensor, scaling: Scaling) -> Fp8Input:
    if scaling.fixed:
        scales = x.new_full((len(x), 1), scaling.fixed, dtype=torch.float32)
    else:
        scales = fp8.scales_for(x, scaling.by_block)
    return Fp8Input(fp8.encode(x, scales), scales.T.contiguous(), x.dtype)


def quantize_input_triton(x: torch.Tensor, scaling: Scaling) -> Fp8Input:
    tokens, k = x.shape
    out, (block, warps) = Fp8Input.empty(tokens, k, scaling, x), block_and_warps(k, scaling)
    _quantize_input_kernel[(tokens, cdiv(k, block))](
        x.contiguous(), *out.as_target(scaling), k, block, num_warps=warps, **chaining(x.device)
    )
    return out


def block_and_warps(k: int, scaling: Scaling) -> tuple[int, int]:
    """A program must see all the values that a scale depends on."""
    block = max(next_power_of_2(k), fp8.BLOCK)
    block = min(block, 1024) if scaling.by_block or scaling.fixed else block
    return block, min(max(block // 512, 4), 16)


@triton.jit
def store_quantized(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    fixed: tl.tensor,
    BY_BLOCK: tl.constexpr,
    K: tl.constexpr,
    HOPPER_OR_NEWER: tl.constexpr,
) -> None:
    """`x` is block program_id(1) of token program_id(0), with zeros past K."""
    GROUP: tl.constexpr = 128 if BY_BLOCK else x.shape[0]
    GROUPS: tl.constexpr = x.shape[0] // GROUP
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    values = x.to(tl.float32).reshape(GROUPS, GROUP)
    if fixed is None:
        # Compared as integers, so that a NaN wins and spoils the scale.
        sizes = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
        scale = tl.where(sizes < _LEAST_PEAK, _LEAST_PEAK, sizes) * (1 / _LARGEST)
    else:
        scale = tl.zeros((GROUPS,), tl.float32) + fixed
    scaled = (values * tl.div_rn(1.0, scale)[:, None]).reshape(x.shape)
    # Before Hopper, Triton's own cast is missing or rounds twice.
    encoded = (
        scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if HOPPER_OR_NEWER else encode_elements(scaled)
    )
    channel = tl.program_id(1) * x.shape[0] + tl.arange(0, x.shape[0])
    tl.store(codes + token * K + channel, encoded.to(tl.uint8), mask=channel < K)
    tl.store(scales + group * tl.num_programs(0) + token, scale, mask=group * GROUP < (K if BY_BLOCK else 1))


@triton.jit
def _quantize_input_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    fixed: tl.tensor,
    BY_BLOCK: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_earlier_kernels(CHAINED)
    values = tl.load(x + tl.program_id(0).to(tl.int64) * K + channel, mask=channel < K, other=0.0)
    store_quantized(values, codes, scales, fixed, BY_BLOCK, K, CHAINED)
