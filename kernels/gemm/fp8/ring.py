"""The `ring` and `stream` designs in FP8. wgmma reads both operands where the copy engine put them.

The steps are dealt out, and split sums are added, as in the MXFP8 kernel of `hopper/`.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input
from servetune.kernels.gemm.hopper.gemm import boxes
from servetune.kernels.gemm.hopper.output import finish
from servetune.kernels.gemm.hopper.ring import advanced, first_step_of
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.launch.gluon import copy_box, release
from servetune.kernels.shapes.gemm import Shape


def launch(x: Fp8Input, weight: Fp8, out: torch.Tensor, tile: Tile, warmup: bool) -> None:
    shape = Shape(len(out), out.shape[1], weight.shape[1])
    rows, columns = tile.blocks(shape)
    programs, groups = tile.programs(shape, describe_gpu(out.device)), tile.warps // 4
    # Unshared tiles pass these too, so that one compiled kernel serves every K and split.
    parts = 1 if programs == columns else rows * programs * groups
    partials = out.new_empty(parts, 64, tile.block_m, dtype=torch.float32)
    # A graph's weights are constants. Outside one, the kernel before this may still be writing them.
    settled = out.is_cuda and torch.cuda.is_current_stream_capturing()
    # No more than it needs, so that the small kernels around it can run beside it.
    sums = tile.block_m * (2 if weight.scaling.by_block else 1)
    registers = 80 if sums <= 32 else 112 if sums == 64 else 168
    fp8_ring_gemm.run(
        *(boxes(x.elements, tile.block_m), boxes(weight.elements, 64), x.scales, weight.scales),
        *(out, partials, arrival_counters(parts, out.device), shape.m, shape.n, shape.steps // tile.unroll),
        *(int(settled), weight.scales.shape[1] > 1, groups, tile.unroll, tile.stages, registers),
        grid=(programs, rows),
        warmup=warmup,
        num_warps=4,
        maxnreg=registers,
        launch_pdl=True,
    )


@gluon.jit(do_not_specialize=["M", "steps", "weights_settled"])
def fp8_ring_gemm(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    M: int,
    N: int,
    steps: int,
    weights_settled: int,
    BY_BLOCK: gl.constexpr,
    GROUPS: gl.constexpr,
    UNROLL: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES * UNROLL, x.block_type.shape[0], 128], x.layout)
    codes = gl.allocate_shared_memory(weight.dtype, [STAGES * UNROLL * GROUPS, 64, 128], weight.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=GROUPS)
    hopper.fence_async_shared()

    all_steps = gl.cdiv(N, 64 * GROUPS) * steps
    first = first_step_of(gl.program_id(0), all_steps)
    count = first_step_of(gl.program_id(0) + 1, all_steps) - first
    stages, share = (inputs, codes, filled, emptied), (first // steps, first % steps, count, steps)
    scales, results = (x_scales, weight_scales), (out, partials, arrivals, M, N, all_steps)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (stages, share, scales, results, 0, BY_BLOCK)),
                (_fetch, (stages, share, x, weight, weights_settled)),
            ],
            [1],
            [REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (stages, share, scales, results, 0, BY_BLOCK)),
                (_multiply, (stages, share, scales, results, 1, BY_BLOCK)),
                (_fetch, (stages, share, x, weight, weights_settled)),
            ],
            [4, 1],
            [REGISTERS, REGISTERS],
        )


@gluon.jit
def _fetch(
    stages: gl.tuple,
    share: gl.tuple,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    weights_settled: int,
) -> None:
    """If the weights are settled, their first lap streams in while earlier kernels still run."""
    _, _, _, emptied = stages
    tile, first_step, count, steps = share
    STAGES: gl.constexpr = emptied.shape[0]
    if weights_settled == 0:
        tl.extra.cuda.gdc_wait()
    step = first_step
    for early in range(gl.minimum(count, STAGES)):
        _fetch_weights(stages, early, weight, tile, step)
        tile, step = advanced(tile, step, steps)
    tl.extra.cuda.gdc_wait()
    for early in range(gl.minimum(count, STAGES)):
        _fetch_inputs(stages, early, x, (first_step + early) % steps)
    lap, stage = 0, 0
    for index in range(STAGES, count):
        if index == count - STAGES // 2:
            tl.extra.cuda.gdc_launch_dependents()
        mbarrier.wait(emptied.index(stage), lap & 1)
        _fetch_weights(stages, stage, weight, tile, step)
        _fetch_inputs(stages, stage, x, step)
        tile, step = advanced(tile, step, steps)
        lap, stage = advanced(lap, stage, STAGES)
    tl.extra.cuda.gdc_launch_dependents()


@gluon.jit
def _fetch_weights(
    stages: gl.tuple, stage: gl.tensor, weight: tma.tensor_descriptor, tile: gl.tensor, step: gl.tensor
) -> None:
    inputs, codes, filled, _ = stages
    UNROLL: gl.constexpr = inputs.shape[0] // filled.shape[0]
    GROUPS: gl.constexpr = codes.shape[0] // inputs.shape[0]
    mbarrier.expect(filled.index(stage), UNROLL * 128 * (64 * GROUPS + inputs.shape[1]))
    for group in gl.static_range(GROUPS):
        for part in gl.static_range(UNROLL):
            corner = [(tile * GROUPS + group) * 64, (step * UNROLL + part) * 128]
            copy_box(
                weight, corner, filled.index(stage), codes.index((stage * GROUPS + group) * UNROLL + part)
            )


@gluon.jit
def _fetch_inputs(stages: gl.tuple, stage: gl.tensor, x: tma.tensor_descriptor, step: gl.tensor) -> None:
    """The copy engine reads rows past M as zeros."""
    inputs, _, filled, _ = stages
    UNROLL: gl.constexpr = inputs.shape[0] // filled.shape[0]
    for part in gl.static_range(UNROLL):
        corner = [gl.program_id(1) * inputs.shape[1], (step * UNROLL + part) * 128]
        copy_box(x, corner, filled.index(stage), inputs.index(stage * UNROLL + part))


@gluon.jit
def _multiply(
    stages: gl.tuple,
    share: gl.tuple,
    scales: gl.tuple,
    results: gl.tuple,
    GROUP: gl.constexpr,
    BY_BLOCK: gl.constexpr,
) -> None:
    inputs, codes, filled, emptied = stages
    tile, step, count, steps = share
    x_scales, weight_scales = scales
    _, _, _, M, N, _ = results
    STAGES: gl.constexpr = filled.shape[0]
    UNROLL: gl.constexpr = inputs.shape[0] // STAGES
    GROUPS: gl.constexpr = codes.shape[0] // inputs.shape[0]
    BLOCK_M: gl.constexpr = inputs.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 32])
    zeros = gl.zeros((64, BLOCK_M), gl.float32, MMA)
    tl.extra.cuda.gdc_wait()
    lap, stage = 0, 0
    while count > 0:
        length = gl.minimum(count, steps - step)
        n = gl.minimum((tile * GROUPS + GROUP) * 64 + gl.arange(0, 64, gl.SliceLayout(1, MMA)), N - 1)
        if not BY_BLOCK:  # loaded now, they have arrived by the end of the tile
            of_rows = gl.load(weight_scales + n)
            if BLOCK_M <= 64:
                of_tokens = _token_scales(x_scales, M, MMA)
        total = zeros
        for index in range(step, step + length):
            mbarrier.wait(filled.index(stage), lap & 1)
            pending = hopper.warpgroup_mma_init(total)
            for part in gl.static_range(UNROLL):
                weights = codes.index((stage * GROUPS + GROUP) * UNROLL + part)
                operand = inputs.index(stage * UNROLL + part).permute((1, 0))
                if BY_BLOCK:
                    block = index * UNROLL + part
                    of_block = gl.load(weight_scales + n * (steps * UNROLL) + block)
                    of_inputs = _token_scales(x_scales + block * M, M, MMA)
                    product = hopper.warpgroup_mma(weights, operand, zeros, use_acc=False)
                    total += product * of_block[:, None] * of_inputs[None, :]
                else:
                    pending = hopper.warpgroup_mma(weights, operand, pending, is_async=True)
            if not BY_BLOCK:
                total = hopper.warpgroup_mma_wait(0, deps=[pending])
            release(emptied.index(stage), True)
            lap, stage = advanced(lap, stage, STAGES)
        if not BY_BLOCK:
            if BLOCK_M > 64:  # there are no registers to hold these for longer
                of_tokens = _token_scales(x_scales, M, MMA)
            total = total * of_rows[:, None] * of_tokens[None, :]
        finish(total, results, (tile, step, length, steps), GROUP, GROUPS)
        count, tile, step = count - length, tile + 1, 0


@gluon.jit
def _token_scales(scales: gl.tensor, M: int, MMA: gl.constexpr) -> gl.tensor:
    """Of this program's rows of x. One address and constant offsets take the fewest registers."""
    BLOCK_M: gl.constexpr = MMA.instr_shape[1]
    first, m = gl.program_id(1) * BLOCK_M, gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA))
    return gl.load(scales + first + m, m < M - first)
