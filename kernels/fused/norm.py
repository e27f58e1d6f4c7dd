"""The residual add and RMSNorm between two sublayers, in one pass."""

import torch
import triton
import triton.language as tl

from servetune.kernels.formats.fp8 import BLOCK, Scaling
from servetune.kernels.formats.fp8_input import NO_TARGET, Fp8Input, quantize_input_reference, store_quantized
from servetune.kernels.formats.mxfp8 import round_trip, rounded_if
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining
from servetune.kernels.launch.sizes import next_power_of_2
from servetune.kernels.launch.spare_rows import empty_input


def add_rms_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    to_mxfp8: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns residual + update, and its norm, which `to_mxfp8` rounds. Both are [tokens, hidden]."""
    norm = add_rms_norm_triton if residual.is_cuda else add_rms_norm_reference
    return norm(residual, update, weight, eps, to_mxfp8)


def add_rms_norm_to_fp8(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, scaling: Scaling
) -> tuple[torch.Tensor, Fp8Input]:
    if residual.is_cuda:
        return add_rms_norm_to_fp8_triton(residual, update, weight, eps, scaling)
    summed, normed = add_rms_norm_reference(residual, update, weight, eps)
    return summed, quantize_input_reference(normed, scaling)


def rms_norm_reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm_reference(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    to_mxfp8: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    summed = residual if update is None else residual + update
    normed = rms_norm_reference(summed, weight, eps)
    return summed, round_trip(normed) if to_mxfp8 else normed


def add_rms_norm_triton(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    to_mxfp8: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    normed = empty_input(residual, residual.shape)
    return _launch(residual, update, weight, eps, (normed, *NO_TARGET), to_mxfp8), normed


def add_rms_norm_to_fp8_triton(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, scaling: Scaling
) -> tuple[torch.Tensor, Fp8Input]:
    normed = Fp8Input.empty(len(residual), residual.shape[1], scaling, residual)
    return _launch(residual, update, weight, eps, normed.as_target(scaling)), normed


def _launch(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    target: tuple[object, ...],
    to_mxfp8: bool = False,
) -> torch.Tensor:
    tokens, hidden = residual.shape
    residual = residual.contiguous()
    summed = residual if update is None else torch.empty_like(residual)
    block = max(next_power_of_2(hidden), BLOCK)
    _add_rms_norm_kernel[(tokens,)](
        *(residual, None if update is None else update.contiguous(), weight, summed, *target),
        *(eps, hidden, block, to_mxfp8),
        num_warps=min(max(block // 512, 1), 8),
        **chaining(residual.device),
    )
    return summed


@triton.jit
def _add_rms_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    fp8_scales: tl.tensor,
    fixed_scale: tl.tensor,
    BY_BLOCK: tl.constexpr,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_MXFP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK)
    live = channel < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + channel
    await_earlier_kernels(CHAINED)
    gain = tl.load(weight + channel, mask=live, other=0.0).to(tl.float32)
    x = tl.load(residual + offsets, mask=live, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, mask=live, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(summed + offsets, x, mask=live)
    wide = x.to(tl.float32)
    result = (wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * gain).to(x.dtype)
    if fp8_scales is None:
        tl.store(normed + offsets, rounded_if(TO_MXFP8, result), mask=live)
    else:
        store_quantized(result, normed, fp8_scales, fixed_scale, BY_BLOCK, HIDDEN, CHAINED)
