"""The ring of stages in shared memory, and the warp that fills it with the checkpoint's own bytes.

A step covers UNROLL boxes of 128 along K. The steps of all output tiles form one sequence, which is
dealt out evenly to the programs. A program's `share` is (its first tile, its first step in that tile,
its count of steps, the steps in a tile).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from servetune.kernels.launch.gluon import copy_box, copy_by_threads


@gluon.jit
def first_step_of(program: gl.tensor, all_steps: gl.tensor) -> gl.tensor:
    return (program.to(gl.int64) * all_steps // gl.num_programs(0)).to(gl.int32)


@gluon.jit
def program_with(step: gl.tensor, all_steps: gl.tensor) -> gl.tensor:
    return (((step.to(gl.int64) + 1) * gl.num_programs(0) - 1) // all_steps).to(gl.int32)


@gluon.jit
def advanced(laps: gl.tensor, place: gl.tensor, length: int) -> tuple[gl.tensor, gl.tensor]:
    wraps = place + 1 == length
    return laps + wraps.to(gl.int32), gl.where(wraps, 0, place + 1)


@gluon.jit
def open_barriers(
    filled: gl.shared_memory_descriptor,
    emptied: gl.shared_memory_descriptor,
    GROUPS: gl.constexpr,
    FETCHING_THREADS: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = filled.shape[0]
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1 + FETCHING_THREADS)  # the copy engine signals too
        mbarrier.init(emptied.index(stage), count=GROUPS)
    hopper.fence_async_shared()


@gluon.jit
def fetch(stages: gl.tuple, share: gl.tuple, sources: gl.tuple) -> None:
    x, _, _, _, weights_settled = sources
    keep_filled(stages, share, weights_settled, _fetch_weights, sources, _fetch_inputs, x)


@gluon.jit
def keep_filled(
    stages: gl.tuple,
    share: gl.tuple,
    weights_settled: int,
    fetch_weights: gl.constexpr,
    weight: gl.tuple,
    fetch_inputs: gl.constexpr,
    x: gl.tuple,
) -> None:
    """If the weights are settled, their first lap streams in while earlier kernels still run."""
    _, _, _, _, emptied = stages
    tile, first_step, count, steps = share
    STAGES: gl.constexpr = emptied.shape[0]
    if weights_settled == 0:
        tl.extra.cuda.gdc_wait()
    step = first_step
    for early in range(gl.minimum(count, STAGES)):
        fetch_weights(stages, early, weight, tile, step, steps)
        tile, step = advanced(tile, step, steps)
    tl.extra.cuda.gdc_wait()
    for early in range(gl.minimum(count, STAGES)):
        fetch_inputs(stages, early, x, (first_step + early) % steps)
    lap, stage = 0, 0
    for index in range(STAGES, count):
        # The next GEMM's first lap should keep the memory busy while this one drains, and not compete sooner.
        if index == count - STAGES // 2:
            tl.extra.cuda.gdc_launch_dependents()
        mbarrier.wait(emptied.index(stage), lap & 1)
        fetch_weights(stages, stage, weight, tile, step, steps)
        fetch_inputs(stages, stage, x, step)
        tile, step = advanced(tile, step, steps)
        lap, stage = advanced(lap, stage, STAGES)
    tl.extra.cuda.gdc_launch_dependents()


@gluon.jit
def _fetch_weights(
    stages: gl.tuple, stage: gl.tensor, sources: gl.tuple, tile: gl.tensor, step: gl.tensor, steps: int
) -> None:
    """A step's scales are too narrow for the copy engine, so threads fetch them, four to a word."""
    inputs, codes, words, filled, _ = stages
    _, weight, scales, N, _ = sources
    ROWS: gl.constexpr = codes.shape[1]
    UNROLL: gl.constexpr = inputs.shape[0] // (2 * filled.shape[0])
    GROUPS: gl.constexpr = 2 * codes.shape[0] // inputs.shape[0]
    mbarrier.expect(filled.index(stage), UNROLL * 128 * (ROWS * GROUPS + 2 * inputs.shape[1]))
    for group in gl.static_range(GROUPS):
        first_n, first_box = (tile * GROUPS + group) * ROWS, (stage * GROUPS + group) * UNROLL
        for part in gl.static_range(UNROLL):
            corner = [first_n, (step * UNROLL + part) * codes.shape[2]]
            copy_box(weight, corner, filled.index(stage), codes.index(first_box + part))
        n = gl.minimum(first_n + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0])), N - 1)
        for part in gl.static_range(UNROLL):
            copy_by_threads(words.index(first_box + part), scales + (n * steps + step) * UNROLL + part)
    async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)


@gluon.jit
def _fetch_inputs(stages: gl.tuple, stage: gl.tensor, x: tma.tensor_descriptor, step: gl.tensor) -> None:
    """The copy engine reads rows past M as zeros."""
    inputs, _, _, filled, _ = stages
    HALVES: gl.constexpr = inputs.shape[0] // filled.shape[0]
    for half in gl.static_range(HALVES):
        corner = [gl.program_id(1) * inputs.shape[1], (step * HALVES + half) * 64]
        copy_box(x, corner, filled.index(stage), inputs.index(stage * HALVES + half))
