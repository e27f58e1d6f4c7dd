"""From a program's sums, [weight rows, rows of x], to the output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from servetune.kernels.gemm.hopper.ring import program_with
from servetune.kernels.launch.gluon import barrier


@gluon.jit
def finish(
    total: gl.tensor, results: gl.tuple, stretch: gl.tuple, GROUP: gl.constexpr, GROUPS: gl.constexpr
) -> None:
    """The program that began a tile stores it, after adding the parts of the programs after it, in order.

    A program hands in a part only for its first tile, before it waits for any, so none waits for ever.
    """
    out, partials, arrivals, M, N, all_steps = results
    tile, first_step, length, steps = stretch
    ROWS: gl.constexpr = total.shape[0]
    BLOCK_M: gl.constexpr = total.shape[1]
    TOGETHER: gl.constexpr = 4 if BLOCK_M <= 16 else 2 if BLOCK_M == 32 else 1  # parts, as registers allow
    n, m = _places(total)
    within = m // 8 * (8 * ROWS) + n * 8 + m % 8  # as the sums lie, so that a warp's words are neighbours
    program = gl.program_id(0)
    own = (gl.program_id(1) * GROUPS + GROUP) * gl.num_programs(0) + program
    part = partials + own.to(gl.int64) * (ROWS * BLOCK_M)
    if first_step > 0:
        gl.store(part + within, total)
        barrier()  # one thread signals for all, so every thread's store must come first
        gl.atomic_add(arrivals + own - program + program_with(tile * steps, all_steps), 1, sem="release")
    else:
        if length < steps:
            others = program_with((tile + 1) * steps - 1, all_steps) - program
            while gl.atomic_add(arrivals + own, 0, sem="acquire") < others:
                pass
            for other in range(1, others + 1, TOGETHER):
                for ahead in gl.static_range(TOGETHER):
                    theirs = part + (other + ahead) * (ROWS * BLOCK_M) + within
                    total += gl.load(theirs, other + ahead <= others, 0.0, cache_modifier=".cg")
            gl.store(arrivals + own, 0)
        _store(total.to(gl.bfloat16), out, (tile * GROUPS + GROUP) * ROWS, M, N)


@gluon.jit
def _places(total: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    n = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
    m = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    return n[:, None], m[None, :]


@gluon.jit
def _store(total: gl.tensor, out: gl.tensor, first_n: gl.tensor, M: int, N: int) -> None:
    if total.shape[1] > 16:  # worth a pass through shared memory, for stores of 16 bytes
        total = gl.convert_layout(total, gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
    n, m = _places(total)
    first_m = gl.program_id(1) * total.shape[1]
    inside = (m < M - first_m) & (first_n + n < N)
    gl.store(out + first_m.to(gl.int64) * N + (m * N + first_n + n), total, mask=inside)
