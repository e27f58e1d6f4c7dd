"""Device code of the MXFP8 GEMM, out[M, N] = x[M, K] @ weight[N, K]^T.

K advances in steps of WORD scale blocks, whose scales one load fetches as a word: byte-wide loads cannot
be pipelined. Rows past M or N re-read the last row, which keeps masks out of the loop.
"""

import triton
import triton.language as tl

from servetune.kernels.formats.mxfp8 import decode_elements, decode_scales
from servetune.kernels.launch.chaining import arrives_last, await_earlier_kernels

# Four E4M3 bytes and their bf16 scales in, four bf16 values out. prmt spreads each byte to 16 bits with
# its sign, and the shift lines its fields up with bf16's, where they read 2^120 too small. An fma
# that adds -0 is a multiply that sm_80 has too.
_WIDEN_PTX = tl.constexpr("""{
.reg .b32 low, high, bias, zero;
mov.b32 bias, 0x7b807b80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xb3a2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87f087f0;
and.b32 high, high, 0x87f087f0;
fma.rn.bf16x2 low, low, bias, zero;
fma.rn.bf16x2 high, high, bias, zero;
fma.rn.bf16x2 $0, low, $3, zero;
fma.rn.bf16x2 $1, high, $4, zero;
}""")


@triton.jit(do_not_specialize=["M"])
def widen(
    x: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: int,
    N: int,
    K: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT: tl.constexpr,
    SKINNY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """bf16 tensor cores, on weights that are widened and scaled in registers.

    The weights are the left operand of Hopper's wgmma, for which they pass through shared memory again
    once widened. SKINNY puts the few rows of x on the left instead. That selects mma.sync, whose
    operands are widened in the registers that it reads.
    """
    STEP: tl.constexpr = 32 * WORD
    m = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), M - 1).to(tl.int64)
    n = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    k = tl.arange(0, STEP)
    first, last = _share_of_k(K // STEP // UNROLL, SPLIT)
    total = tl.zeros((BLOCK_M, BLOCK_N) if SKINNY else (BLOCK_N, BLOCK_M), tl.float32)
    await_earlier_kernels(CHAINED)
    for iteration in range(first, last):
        for offset in tl.static_range(UNROLL):
            step = iteration * UNROLL + offset
            words = tl.load(weight_scales + n * (K // STEP) + step).to(tl.int32)
            codes = tl.load(weight + n[:, None] * K + k[None, :] + step * STEP)
            if SKINNY:
                inputs = tl.load(x + m[:, None] * K + k[None, :] + step * STEP)
                weights = widened(codes, scales_by_joins(words, BLOCK_N, WORD), inputs.dtype)
                total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
            else:
                inputs = tl.load(x + m[None, :] * K + k[:, None] + step * STEP)
                weights = widened(codes, (words[:, None] >> (8 * (k[None, :] // 32))) & 255, inputs.dtype)
                total = tl.dot(weights, inputs, total, input_precision="ieee")
    _finish(tl.trans(total) if SKINNY else total, out, partials, arrivals, M, N, BLOCK_M, BLOCK_N, SPLIT)


@triton.jit(do_not_specialize=["M"])
def diagonal(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: int,
    N: int,
    K: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """FP8 tensor cores on a block-diagonal x, so that each scale block sums into columns of its own."""
    STEP: tl.constexpr = 32 * WORD
    column = tl.arange(0, WORD * BLOCK_M)
    block = column // BLOCK_M
    m = tl.minimum(tl.program_id(0) * BLOCK_M + column % BLOCK_M, M - 1).to(tl.int64)
    n = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    k = tl.arange(0, STEP)
    on_diagonal = (k[:, None] // 32) == block[None, :]
    first, last = _share_of_k(K // STEP // UNROLL, SPLIT)
    total = tl.zeros((BLOCK_N, WORD * BLOCK_M), tl.float32)
    await_earlier_kernels(CHAINED)
    for iteration in range(first, last):
        for offset in tl.static_range(UNROLL):
            step = iteration * UNROLL + offset
            elements = tl.load(weight + n[:, None] * K + k[None, :] + step * STEP)
            inputs = tl.load(x + m[None, :] * K + k[:, None] + step * STEP, mask=on_diagonal, other=0.0)
            words = tl.load(weight_scales + n * (K // STEP) + step).to(tl.int32)
            x_words = tl.load(x_scales + m * (K // STEP) + step).to(tl.int32)
            scale = decode_scales((words[:, None] >> (8 * block[None, :])) & 255)
            x_scale = decode_scales((x_words >> (8 * block)) & 255)
            total += tl.dot(elements, inputs) * (scale * x_scale[None, :])
    summed = tl.sum(total.reshape(BLOCK_N, WORD, BLOCK_M), 1)
    _finish(summed, out, partials, arrivals, M, N, BLOCK_M, BLOCK_N, SPLIT)


@triton.jit(do_not_specialize=["M"])
def scaled(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: int,
    N: int,
    K: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Blackwell's tensor cores, which apply MXFP8 scales themselves. It takes the scales as bytes."""
    STEP: tl.constexpr = 32 * WORD * UNROLL
    m = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), M - 1).to(tl.int64)
    n = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    first, last = _share_of_k(K // STEP, SPLIT)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    await_earlier_kernels(CHAINED)
    for step in range(first, last):
        k, block = step * STEP + tl.arange(0, STEP), step * (STEP // 32) + tl.arange(0, STEP // 32)
        elements = tl.load(weight + n[:, None] * K + k[None, :])
        inputs = tl.load(x + m[None, :] * K + k[:, None])
        scale = tl.load(weight_scales + n[:, None] * (K // 32) + block[None, :])
        x_scale = tl.load(x_scales + m[:, None] * (K // 32) + block[None, :])
        total = tl.dot_scaled(elements, scale, "e4m3", inputs, x_scale, "e4m3", total)
    _finish(total, out, partials, arrivals, M, N, BLOCK_M, BLOCK_N, SPLIT)


@triton.jit
def scales_by_joins(words: tl.tensor, ROWS: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    """Each element's scale byte. An arange here would pin the widening to the layout of the load."""
    if WORD == 4:
        scales = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    elif WORD == 2:
        scales = tl.join(words, words >> 8)
    else:
        scales = words
    by_block = (scales & 255).reshape(ROWS, WORD, 1)
    return by_block.broadcast_to(ROWS, WORD, 32).reshape(ROWS, WORD * 32)


@triton.jit
def widened(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        # Byte 0 is the subnormal 2^-127. Byte 255 becomes infinity: as a NaN does, it spoils the sum.
        factors = tl.maximum(scales << 7, 0x40).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        values = tl.inline_asm_elementwise(
            _WIDEN_PTX, "=r,=r,r,r,r", [codes, factors], dtype=tl.bfloat16, is_pure=True, pack=4
        )
    else:
        values = (decode_elements(codes) * decode_scales(scales)).to(DTYPE)
    return values


@triton.jit
def _share_of_k(ITERATIONS: tl.constexpr, SPLIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    part = tl.program_id(2)
    return part * ITERATIONS // SPLIT, (part + 1) * ITERATIONS // SPLIT


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: int,
    N: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Stores a tile. Under split-K the last program to arrive sums the parts, always in the same order."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = m[None, :] * N + n[:, None]
    inside = (m[None, :] < M) & (n[:, None] < N)
    if SPLIT == 1:
        tl.store(out + offsets, total, mask=inside)
    else:
        parts = partials + m[None, :] * (SPLIT * N) + n[:, None]
        tl.store(parts + tl.program_id(2) * N, total, mask=inside)
        if arrives_last(arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), SPLIT):
            summed = tl.load(parts, mask=inside, cache_modifier=".cg")
            for part in tl.static_range(1, SPLIT):
                summed += tl.load(parts + part * N, mask=inside, cache_modifier=".cg")
            tl.store(out + offsets, summed, mask=inside)
