"""The grouped GEMM's `direct` design, for the few pairs that an expert gets in a decode step.

Weights go from memory straight to the registers that mma.sync reads, and many small programs hide the
wait. A sum's order is free, so K is shuffled, in both operands alike, to suit loads of 16 bytes.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from servetune.kernels.gemm.grouped_kernel import (
    FACTOR_PTX,
    LEFT_FOR_THE_SUM,
    finish,
    nibbles_ptx,
    pairs_of_block,
)
from servetune.kernels.gemm.hopper.operands import linear_layout, mxfp8_pairs
from servetune.kernels.launch.chaining import await_earlier_kernels
from servetune.kernels.launch.gluon import as_left_operand

_NIBBLES_PTX = gl.constexpr(nibbles_ptx(factors=1))


@gluon.constexpr_function
def _words_layout(rows: int, warps: int) -> Any:
    """64 bytes of each row, of which each of four lanes takes 16."""
    spread = [(row, 0) for row in (16, 32, 64, 128) if row < rows]
    split = warps.bit_length() - 1
    lanes = [(0, 4), (0, 8), (1, 0), (2, 0), (4, 0)]
    return linear_layout([(0, 1), (0, 2), (8, 0), *spread[split:]], lanes, spread[:split], (rows, 16))


@gluon.constexpr_function
def _inputs_layout(rows: int, width: int, warps: int) -> Any:
    """Each lane takes the values along K whose weights it holds. Every warp takes all of x."""
    registers = [*((0, k) for k in (1, 2, 4, 8, 16) if k < width // 4), *[(8, 0)] * (rows > 8)]
    lanes = [(0, width // 4), (0, width // 2), (1, 0), (2, 0), (4, 0)]
    return linear_layout(registers, lanes, [(0, 0)] * (warps.bit_length() - 1), (rows, width))


@gluon.jit(do_not_specialize=["pairs", "fan_out"])
def direct_gemm(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    row_scales: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    counts: gl.tensor,
    order: gl.tensor,
    pairs: int,
    fan_out: int,
    N: gl.constexpr,
    K: gl.constexpr,
    EXPERTS: gl.constexpr,
    PADDED_EXPERTS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    UNROLL: gl.constexpr,
    SPLIT: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """`weight` comes as 32-bit words, and `scales` as one word for each step of 128."""
    WIDTH: gl.constexpr = 64 if row_scales is None else 128  # of what one load brings
    LOADS: gl.constexpr = 128 // WIDTH
    STEPS: gl.constexpr = K // 128
    WORDS: gl.constexpr = _words_layout(BLOCK_N, gl.num_warps())
    INPUTS: gl.constexpr = _inputs_layout(BLOCK_M, WIDTH, gl.num_warps())
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    await_earlier_kernels(CHAINED)
    expert, first, end = 0, gl.program_id(1) * BLOCK_M, pairs
    if counts is not None:
        each = gl.arange(0, PADDED_EXPERTS, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        expert, first, end = pairs_of_block(counts, each, EXPERTS, BLOCK_M)
    if first >= end:
        return
    m, live = _pairs(order, first + gl.arange(0, BLOCK_M, gl.SliceLayout(1, INPUTS)), end)
    inputs = x + (m // fan_out)[:, None] * K + gl.arange(0, WIDTH, gl.SliceLayout(0, INPUTS))[None, :]
    n = gl.program_id(0) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, WORDS))
    row, column = (expert * N + gl.minimum(n, N - 1)).to(gl.int64), gl.arange(0, 16, gl.SliceLayout(0, WORDS))
    codes, words = weight + row[:, None] * (STEPS * LOADS * 16) + column[None, :], scales + row * STEPS
    total, part = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, MMA), gl.program_id(2)
    for iteration in range(part * (STEPS // UNROLL) // SPLIT, (part + 1) * (STEPS // UNROLL) // SPLIT):
        step = iteration * UNROLL
        for offset in gl.static_range(UNROLL):
            word = gl.load(words + step + offset)[:, None]
            for half in gl.static_range(LOADS):
                quads = _streamed(codes + step * LOADS * 16 + (offset * LOADS + half) * 16)
                if row_scales is None:
                    widened = mxfp8_pairs(quads, word, column[None, :] // 8 + 2 * half)
                else:
                    widened = _nvfp4_pairs(quads, word, column[None, :] // 2)
                rows = gl.load(inputs + step * 128 + (offset * 128 + half * WIDTH), live[:, None], 0.0)
                total = _product(widened, rows, total)

    m, live = _pairs(order, first + gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA)), end)
    n = gl.program_id(0) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, MMA))[:, None]
    if row_scales is not None:
        total *= gl.load(row_scales + expert * N + gl.minimum(n, N - 1)) * LEFT_FOR_THE_SUM
    finish(total, out, partials, arrivals, m[None, :], n, live[None, :] & (n < N), N, SPLIT)


@gluon.jit
def _pairs(order: gl.tensor, places: gl.tensor, end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    live = places < end
    if order is not None:
        places = gl.load(order + places, live, 0)
    return places.to(gl.int64), live


@gluon.jit
def _streamed(words: gl.tensor) -> gl.tensor:
    """A load takes 64 bytes of a row. The hint makes memory deliver the next ones with them."""
    return gl.inline_asm_elementwise(
        "ld.global.cg.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,l,l,l,l",
        [words.to(gl.int64)],
        gl.int32,
        is_pure=False,
        pack=4,
    )


@gluon.jit
def _nvfp4_pairs(quads: gl.tensor, word: gl.tensor, block: gl.tensor) -> gl.tensor:
    scales = (word >> (8 * block).to(gl.int64)).to(gl.int32) & 127
    factors = gl.inline_asm_elementwise(FACTOR_PTX, "=r,r", [scales], gl.int32, is_pure=True, pack=1)
    a, b, c, d = gl.inline_asm_elementwise(
        _NIBBLES_PTX, "=r,=r,=r,=r,r,r", [quads, factors], (gl.int32,) * 4, is_pure=True, pack=1
    )
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.jit
def _product(pairs: gl.tensor, rows: gl.tensor, total: gl.tensor) -> gl.tensor:
    """The four lanes of a row take turns along the shuffled K, a pair at a time."""
    MMA: gl.constexpr = total.type.layout
    ROWS: gl.constexpr = total.shape[0]
    BLOCK_M: gl.constexpr = rows.shape[0]
    WIDTH: gl.constexpr = rows.shape[1]
    left = as_left_operand(pairs.reshape(ROWS, 4, WIDTH // 8).permute(0, 2, 1).reshape(ROWS, WIDTH // 2), MMA)
    right = rows.reshape(BLOCK_M, 4, WIDTH // 8, 2).permute(2, 1, 3, 0).reshape(WIDTH, BLOCK_M)
    return hopper.mma_v2(
        left, gl.convert_layout(right, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True), total
    )
