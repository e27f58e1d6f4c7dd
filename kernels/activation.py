"""The gated activation of an MLP, on its fused gate and up projection."""

import torch
import triton
import triton.language as tl

from servetune.kernels.launch import await_earlier_kernels, chaining
from servetune.kernels.mxfp8 import round_trip, rounded_if

_BLOCK = 1024


def silu_and_mul(gate_up: torch.Tensor, to_mxfp8: bool = False) -> torch.Tensor:
    """[tokens, 2 * width] to [tokens, width]; the gate is the first half. `to_mxfp8` rounds the result."""
    return (silu_and_mul_triton if gate_up.is_cuda else silu_and_mul_reference)(gate_up, to_mxfp8)


def silu_and_mul_reference(gate_up: torch.Tensor, to_mxfp8: bool = False) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out = (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)
    return round_trip(out) if to_mxfp8 else out


def silu_and_mul_triton(gate_up: torch.Tensor, to_mxfp8: bool = False) -> torch.Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_and_mul_kernel[(tokens, triton.cdiv(width, _BLOCK))](
        gate_up.contiguous(), out, width, _BLOCK, to_mxfp8, **chaining(out.device)
    )
    return out


@triton.jit
def _silu_and_mul_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_MXFP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channel < WIDTH
    await_earlier_kernels(CHAINED)
    gate = tl.load(gate_up + 2 * token * WIDTH + channel, mask=live).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + channel, mask=live).to(tl.float32)
    result = (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + channel, rounded_if(TO_MXFP8, result), mask=live)
