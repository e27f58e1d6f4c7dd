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
