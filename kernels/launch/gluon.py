"""What the Gluon kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# Gluon renamed these after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_by_threads = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def release(emptied: gl.shared_memory_descriptor, due: gl.tensor) -> None:
    barrier()  # one thread signals for its whole group
    mbarrier.arrive(emptied, pred=due)


@gluon.jit
def as_left_operand(pairs: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """Reads each 32-bit register as the two bf16 values that it holds."""
    doubled = gl.join(pairs, pairs).reshape(pairs.shape[0], 2 * pairs.shape[1])
    placed = gl.convert_layout(doubled, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [placed], gl.bfloat16, is_pure=True, pack=2)
