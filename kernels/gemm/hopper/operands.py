"""From half a box in shared memory, 64 along K, to the tensor cores' operands in registers.

The reshapes and permutations here only rename registers, which `assert_trivial` holds at compile time.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from servetune.kernels.launch.gluon import as_left_operand

# Two of a word's E4M3 bytes, chosen by $3, and their scale twice over as bf16 in; two bf16 values out.
# gemm_designs._WIDEN_PTX explains the steps.
_WIDEN_PAIR_PTX = gl.constexpr("""{
.reg .b32 pair, bias;
mov.b32 bias, 0x7b807b80;
prmt.b32 pair, $1, 0, $3;
shl.b32 pair, pair, 4;
and.b32 pair, pair, 0x87f087f0;
mul.rn.bf16x2 pair, pair, bias;
mul.rn.bf16x2 $0, pair, $2;
}""")
_LOW_BYTES, _HIGH_BYTES = gl.constexpr(0x9180), gl.constexpr(0xB3A2)


@gluon.constexpr_function
def linear_layout(registers: Any, lanes: Any, warps: Any, shape: Any) -> Any:
    """Each list holds the (row, column) that one bit of that index adds."""
    registers, lanes, warps = ([list(step) for step in bits] for bits in (registers, lanes, warps))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], list(shape))


@gluon.constexpr_function
def _pairs_for_wgmma() -> Any:
    """wgmma's left operand, with each thread's two neighbouring elements counted as one."""
    lanes = [(0, 1), (0, 2), (1, 0), (2, 0), (4, 0)]
    return linear_layout([(8, 0), (0, 4), (0, 8), (0, 16)], lanes, [(16, 0), (32, 0)], (64, 32))


@gluon.constexpr_function
def _words_for_mma(rows: int) -> Any:
    """16 bytes in a row for each thread. Lanes take rows 0, 4, 1, 5, ..., which lie in different banks."""
    lanes = [(0, 4), (0, 8), (4, 0), (1, 0), (2, 0)]
    warps = [(row, 0) for row in (16, 32, 64) if row < rows]
    return linear_layout([(0, 1), (0, 2), (8, 0)], lanes, warps, (rows, 16))


@gluon.constexpr_function
def _inputs_for_mma(rows: int, warps: int) -> Any:
    """Each thread takes the 16 values along K whose weights it holds. Every warp takes all of x."""
    registers = [(0, 1), (0, 2), (0, 4), (0, 8), *[(8, 0)] * (rows > 8)]
    lanes = [(0, 16), (0, 32), (1, 0), (2, 0), (4, 0)]
    return linear_layout(registers, lanes, [(0, 0)] * (warps.bit_length() - 1), (rows, 64))


@gluon.jit
def weights_for_wgmma(
    codes: gl.shared_memory_descriptor,
    words: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """wgmma reads x where it lies, so the weights must keep their order, and come two bytes at a time."""
    LAYOUT: gl.constexpr = _pairs_for_wgmma()
    pairs = codes.slice(32 * HALF, 32, dim=1).load(LAYOUT).to(gl.int32)
    word = words.load(gl.SliceLayout(1, LAYOUT))[:, None]
    in_first_block = gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :] < 16
    factors = gl.where(in_first_block, _factor(word, 2 * HALF), _factor(word, 2 * HALF + 1))
    return as_left_operand(_widened_pairs(pairs, factors, _LOW_BYTES), MMA)


@gluon.jit
def weights_for_mma(
    codes: gl.shared_memory_descriptor,
    words: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """A sum's order is free, so K is shuffled, here and in `inputs_for_mma` alike, to suit wide loads.

    The rows are shuffled too, which `rows_in_order` undoes.
    """
    ROWS: gl.constexpr = codes.shape[0]
    LAYOUT: gl.constexpr = _words_for_mma(ROWS)
    quads = codes.slice(16 * HALF, 16, dim=1).load(LAYOUT)
    block = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] // 8 + 2 * HALF
    pairs = mxfp8_pairs(quads, words.load(gl.SliceLayout(1, LAYOUT))[:, None], block)
    return as_left_operand(pairs.reshape(ROWS // 8, 2, 4, 4, 8).permute(0, 2, 1, 4, 3).reshape(ROWS, 32), MMA)


@gluon.jit
def mxfp8_pairs(quads: gl.tensor, word: gl.tensor, block: gl.tensor) -> gl.tensor:
    """Each word of four elements as two pairs of bf16, scaled by byte `block` of its row's `word`."""
    factors = _factor(word, block)
    return gl.join(_widened_pairs(quads, factors, _LOW_BYTES), _widened_pairs(quads, factors, _HIGH_BYTES))


@gluon.jit
def inputs_for_mma(inputs: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = inputs.shape[0]
    values = inputs.load(_inputs_for_mma(ROWS, gl.num_warps()))
    shuffled = values.reshape(ROWS, 4, 8, 2).permute(2, 1, 3, 0).reshape(64, ROWS)
    return gl.convert_layout(shuffled, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)


@gluon.jit
def rows_in_order(total: gl.tensor) -> gl.tensor:
    return total.reshape(total.shape[0] // 8, 4, 2, total.shape[1]).permute(0, 2, 1, 3).reshape(total.shape)


@gluon.jit
def _factor(word: gl.tensor, block: gl.tensor) -> gl.tensor:
    """One of a word's scales, twice over as bf16. Byte 0 is the subnormal 2^-127; 255 becomes infinity."""
    return gl.maximum(((word >> (8 * block)) & 255) * 0x00800080, 0x00400040)


@gluon.jit
def _widened_pairs(codes: gl.tensor, factors: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    operands = [codes, factors, gl.full_like(codes, BYTES)]
    return gl.inline_asm_elementwise(_WIDEN_PAIR_PTX, "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1)
