"""The `plain` design, in Triton: for any GPU and any K, and for experts."""

import torch
import triton
import triton.language as tl

from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input
from servetune.kernels.formats.mxfp8 import decode_elements
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.grouped_kernel import finish, pairs_of_block
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, await_earlier_kernels, chaining, describe_gpu


def launch(
    x: Fp8Input, weight: Fp8, out: torch.Tensor, groups: Groups | None, tile: Tile, warmup: bool
) -> None:
    (pairs, n), experts = out.shape, len(groups.counts) if groups else 1
    # Each expert with a pair may leave one block partly filled.
    blocks = (pairs + min(experts, pairs) * (tile.block_m - 1)) // tile.block_m
    columns = triton.cdiv(n, tile.block_n)
    partials = arrivals = None
    if tile.split_k > 1:
        partials = out.new_empty(pairs, tile.split_k, n, dtype=torch.float32)
        arrivals = arrival_counters(blocks * columns, out.device)
    codes = _element_type(out.device)
    plain_gemm.run(
        *(
            x.elements.view(codes),
            x.scales,
            weight.elements.view(codes),
            weight.scales,
            out,
            partials,
            arrivals,
        ),
        *((groups.counts, groups.order) if groups else (None, None)),
        *(
            pairs,
            len(x),
            n,
            weight.shape[1],
            weight.scales.shape[1],
            experts,
            triton.next_power_of_2(experts),
        ),
        *(tile.block_m, tile.block_n, tile.split_k),
        grid=(columns, blocks, tile.split_k),
        warmup=warmup,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chaining(out.device),
    )


def _element_type(device: torch.device) -> torch.dtype:
    """Before Ada there are no FP8 tensor cores, and the kernel gets bytes."""
    has_fp8 = device.type == "cuda" and describe_gpu(device).capability >= 89
    return torch.float8_e4m3fn if has_fp8 else torch.uint8


@triton.jit(do_not_specialize=["pairs", "tokens"])
def plain_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    pairs: int,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALES: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one block of one expert's pairs, and some of that expert's rows."""
    STEPS: tl.constexpr = (K + 127) // 128
    await_earlier_kernels(CHAINED)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.minimum(n, N - 1).to(tl.int64)
    if counts is None:
        m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = m < pairs
    else:
        expert, first, end = pairs_of_block(counts, tl.arange(0, PADDED_EXPERTS), EXPERTS, BLOCK_M)
        if first >= end:
            return
        live = first + tl.arange(0, BLOCK_M) < end
        m = tl.load(order + first + tl.arange(0, BLOCK_M), mask=live, other=0)
        row += expert * N
    token = tl.minimum(m // (pairs // tokens), tokens - 1).to(tl.int64)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    part = tl.program_id(2)
    for step in range(part * STEPS // SPLIT, (part + 1) * STEPS // SPLIT):
        at = step * 128 + tl.arange(0, 128)[None, :]
        inside = (at < K) | (K % 128 == 0)
        weights = _operand(weight + row[:, None] * K + at, inside)
        inputs = tl.trans(_operand(x + token[:, None] * K + at, live[:, None] & inside))
        if SCALES > 1:
            of_rows = tl.load(weight_scales + row * SCALES + step)
            total += tl.dot(weights, inputs) * (of_rows[:, None] * tl.load(x_scales + step * tokens + token))
        else:
            total = tl.dot(weights, inputs, total)
    if SCALES == 1:
        total *= tl.load(weight_scales + row)[:, None] * tl.load(x_scales + token)
    stored = live[:, None] & (n < N)[None, :]
    finish(tl.trans(total), out, partials, arrivals, m.to(tl.int64)[:, None], n[None, :], stored, N, SPLIT)


@triton.jit
def _operand(elements: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Bytes are widened to float16, which holds them exactly."""
    values = tl.load(elements, inside, 0.0)
    if values.dtype == tl.uint8:
        values = decode_elements(values).to(tl.float16)
    return values
