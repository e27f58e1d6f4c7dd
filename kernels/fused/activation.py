"""The gated activation of an MLP, on its fused gate and up projection."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.formats.fp8_input import (
    NO_TARGET,
    Fp8Input,
    block_and_warps,
    quantize_input_reference,
    store_quantized,
)
from servetune.kernels.formats.mxfp8 import round_trip, rounded_if
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining
from servetune.kernels.launch.sizes import cdiv
from servetune.kernels.launch.spare_rows import empty_input

_BLOCK = 1024


@dataclass(frozen=True)
class Clamp:
    """MiniMax's form: (up + 1) * gate * sigmoid(alpha * gate), with the gate below the limit and |up| too."""

    alpha: float
    limit: float


def silu_and_mul(gate_up: torch.Tensor, to_mxfp8: bool = False, clamp: Clamp | None = None) -> torch.Tensor:
    """[tokens, 2 * width] to [tokens, width]; the gate is the first half. `to_mxfp8` rounds the result."""
    return (silu_and_mul_triton if gate_up.is_cuda else silu_and_mul_reference)(gate_up, to_mxfp8, clamp)


def silu_and_mul_to_fp8(gate_up: torch.Tensor, scaling: Scaling, clamp: Clamp | None = None) -> Fp8Input:
    if gate_up.is_cuda:
        return silu_and_mul_to_fp8_triton(gate_up, scaling, clamp)
    return quantize_input_reference(silu_and_mul_reference(gate_up, clamp=clamp), scaling)


def silu_and_mul_reference(
    gate_up: torch.Tensor, to_mxfp8: bool = False, clamp: Clamp | None = None
) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    if clamp:
        gate = gate.clamp(max=clamp.limit)
        gated = gate * torch.sigmoid(clamp.alpha * gate) * (up.clamp(-clamp.limit, clamp.limit) + 1)
    else:
        gated = torch.nn.functional.silu(gate) * up
    out = gated.to(gate_up.dtype)
    return round_trip(out) if to_mxfp8 else out


def silu_and_mul_triton(
    gate_up: torch.Tensor, to_mxfp8: bool = False, clamp: Clamp | None = None
) -> torch.Tensor:
    out = empty_input(gate_up, (len(gate_up), gate_up.shape[1] // 2))
    _launch(gate_up, (out, *NO_TARGET), clamp, _BLOCK, 4, to_mxfp8)
    return out


def silu_and_mul_to_fp8_triton(
    gate_up: torch.Tensor, scaling: Scaling, clamp: Clamp | None = None
) -> Fp8Input:
    width = gate_up.shape[1] // 2
    out = Fp8Input.empty(len(gate_up), width, scaling, gate_up)
    _launch(gate_up, out.as_target(scaling), clamp, *block_and_warps(width, scaling))
    return out


def _launch(
    gate_up: torch.Tensor,
    target: tuple[object, ...],
    clamp: Clamp | None,
    block: int,
    warps: int,
    to_mxfp8: bool = False,
) -> None:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    _silu_and_mul_kernel[(tokens, cdiv(width, block))](
        *(gate_up.contiguous(), *target, *((clamp.alpha, clamp.limit) if clamp else (None, None))),
        *(width, block, to_mxfp8),
        num_warps=warps,
        **chaining(gate_up.device),
    )


@triton.jit
def _silu_and_mul_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    fp8_scales: tl.tensor,
    fixed_scale: tl.tensor,
    BY_BLOCK: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_MXFP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channel < WIDTH
    await_earlier_kernels(CHAINED)
    gate = tl.load(gate_up + 2 * token * WIDTH + channel, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + channel, mask=live, other=0.0).to(tl.float32)
    if LIMIT is None:
        gated = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, LIMIT)
        gated = gate * tl.sigmoid(ALPHA * gate) * (tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1)
    result = gated.to(gate_up.dtype.element_ty)
    if fp8_scales is None:
        tl.store(out + token * WIDTH + channel, rounded_if(TO_MXFP8, result), mask=live)
    else:
        store_quantized(result, out, fp8_scales, fixed_scale, BY_BLOCK, WIDTH, CHAINED)
