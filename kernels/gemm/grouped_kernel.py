"""Device code of the grouped GEMM. Its two designs are those of `gemm_designs.widen`."""

import triton
import triton.language as tl

from servetune.kernels.formats.mxfp8 import decode_elements
from servetune.kernels.formats.nvfp4 import decode_nibbles
from servetune.kernels.gemm.dense_kernels import scales_by_joins, widened
from servetune.kernels.launch.chaining import arrives_last, await_earlier_kernels


def nibbles_ptx(factors: int) -> str:
    """Four bytes, and one factor or four, in; each byte's two elements out, as bf16.

    prmt pairs a byte's halves, and one product puts their signs at bit 15 and their other bits at 8 to 6,
    where they read 2^126 too small.
    """
    each_byte = (
        f"""
prmt.b32 pair, low, high, {0x8480 + 0x101 * byte};
mul.lo.u32 pair, pair, 0x1040;
and.b32 pair, pair, 0x81c081c0;
fma.rn.bf16x2 ${byte}, pair, ${5 + byte % factors}, zero;"""
        for byte in range(4)
    )
    return f"""{{
.reg .b32 low, high, pair, zero;
mov.b32 zero, 0x80008000;
and.b32 low, $4, 0x0f0f0f0f;
shr.b32 high, $4, 4;
and.b32 high, high, 0x0f0f0f0f;{"".join(each_byte)}
}}"""


_WIDEN_NIBBLES_PTX = tl.constexpr(nibbles_ptx(factors=4))
# An E4M3 byte in, and twice over as bf16 out. A scale of 448 leaves room for 2^119 of those 2^126.
FACTOR_PTX = tl.constexpr("""{
.reg .b32 pair, power, zero;
mov.b32 zero, 0x80008000;
mul.lo.u32 pair, $1, 0x00100010;
mov.b32 power, 0x7b807b80;
fma.rn.bf16x2 pair, pair, power, zero;
mov.b32 power, 0x7b007b00;
fma.rn.bf16x2 $0, pair, power, zero;
}""")
LEFT_FOR_THE_SUM = tl.constexpr(2.0**7)


@triton.jit(do_not_specialize=["pairs", "fan_out"])
def grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    pairs: int,
    fan_out: int,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT: tl.constexpr,
    SKINNY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one block of one expert's pairs, and some of that expert's rows."""
    STEP: tl.constexpr = 32 * WORD
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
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
    inputs = x + (m // fan_out).to(tl.int64)[:, None] * K
    k = tl.arange(0, STEP)[None, :]
    DTYPE: tl.constexpr = x.dtype.element_ty
    total = tl.zeros((BLOCK_M, BLOCK_N) if SKINNY else (BLOCK_N, BLOCK_M), tl.float32)
    part = tl.program_id(2)
    for iteration in range(part * (STEPS // UNROLL) // SPLIT, (part + 1) * (STEPS // UNROLL) // SPLIT):
        for offset in tl.static_range(UNROLL):
            step = iteration * UNROLL + offset
            at = step * STEP + k
            inside = (at < K) | (K % STEP == 0)
            if row_scales is not None:
                pair = step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :]
                codes = tl.load(weight + row[:, None] * (K // 2) + pair)
                weights = _widened_nvfp4(codes, tl.load(scales + row * STEPS + step), DTYPE)
            elif scales is not None:
                words = tl.load(scales + row * STEPS + step).to(tl.int32)
                codes = tl.load(weight + row[:, None] * K + at)
                weights = widened(codes, scales_by_joins(words, BLOCK_N, WORD), DTYPE)
            else:
                weights = tl.load(weight + row[:, None] * K + at, inside, 0.0)
            rows = tl.load(inputs + at, live[:, None] & inside, 0.0)
            if SKINNY:
                total = tl.dot(rows, tl.trans(weights), total, input_precision="ieee")
            else:
                total = tl.dot(weights, tl.trans(rows), total, input_precision="ieee")
    if not SKINNY:
        total = tl.trans(total)
    if row_scales is not None:
        total *= tl.load(row_scales + row)[None, :] * (LEFT_FOR_THE_SUM if tl.bfloat16 == DTYPE else 1.0)
    finish(
        total,
        out,
        partials,
        arrivals,
        m.to(tl.int64)[:, None],
        n[None, :],
        live[:, None] & (n < N)[None, :],
        N,
        SPLIT,
    )


@triton.jit
def pairs_of_block(
    counts: tl.tensor, each: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block's expert, and its stretch of the order, up to that expert's end. A spare one's is empty."""
    block = tl.program_id(1)
    count = tl.load(counts + each, mask=each < EXPERTS, other=0)
    blocks = tl.cdiv(count, BLOCK_M)
    before = (tl.cumsum(blocks, 0) <= block).to(tl.int32)
    expert = tl.sum(before)
    first = block * BLOCK_M + tl.sum(before * (count - blocks * BLOCK_M))
    return expert, first, tl.sum(tl.where(each <= expert, count, 0))


@triton.jit
def _widened_nvfp4(codes: tl.tensor, words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A step's elements times their block scales, of which each row has one word."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = codes.shape[1] // 8
    low = words.to(tl.int32)
    if BLOCKS == 8:
        low = tl.join(low, (words >> 32).to(tl.int32))
    if BLOCKS == 2:
        scales = tl.join(low, low >> 8)
    else:
        scales = tl.join(tl.join(low, low >> 16), tl.join(low >> 8, low >> 24))
    scales = (scales & 127).reshape(ROWS, BLOCKS, 1).broadcast_to(ROWS, BLOCKS, 8).reshape(codes.shape)
    if tl.bfloat16 == DTYPE:
        factors = tl.inline_asm_elementwise(FACTOR_PTX, "=r,r", [scales], tl.int32, is_pure=True, pack=1)
        pairs = tl.inline_asm_elementwise(
            _WIDEN_NIBBLES_PTX, "=r,=r,=r,=r,r,r,r,r,r", [codes, factors], tl.int32, is_pure=True, pack=4
        )
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        factors = decode_elements(scales)
        values = tl.join(decode_nibbles(codes) * factors, decode_nibbles(codes >> 4) * factors).to(DTYPE)
    return values.reshape(ROWS, 16 * BLOCKS)


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    N: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Under split-K the last program to arrive sums the parts, always in the same order."""
    target = out + m * N + n
    if SPLIT == 1:
        tl.store(target, total, mask=inside)
    else:
        parts = partials + m * (SPLIT * N) + n
        tl.store(parts + tl.program_id(2) * N, total, mask=inside)
        if arrives_last(arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), SPLIT):
            summed = tl.load(parts, mask=inside, cache_modifier=".cg")
            for part in tl.static_range(1, SPLIT):
                summed += tl.load(parts + part * N, mask=inside, cache_modifier=".cg")
            tl.store(target, summed, mask=inside)
