"""The `ring` and `stream` designs in FP8. wgmma reads both operands where the copy engine put them.

The steps are dealt out, and split sums are added, as in the MXFP8 kernel of `hopper/`. Block scales
travel through the ring too, since a load from global memory would stall every step.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input
from servetune.kernels.gemm.hopper.gemm import boxes
from servetune.kernels.gemm.hopper.output import finish
from servetune.kernels.gemm.hopper.ring import advanced, first_step_of, keep_filled, open_barriers
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.launch.gluon import copy_box, copy_by_threads, release
from servetune.kernels.shapes.gemm import Shape

_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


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
    if BY_BLOCK:
        FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        block_scales = (
            gl.allocate_shared_memory(gl.float32, [STAGES * UNROLL, x.block_type.shape[0]], FLAT),
            gl.allocate_shared_memory(gl.float32, [STAGES * UNROLL * GROUPS, 64], FLAT),
        )
    else:
        block_scales = ()  # type: ignore[assignment]
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    open_barriers(filled, emptied, GROUPS, 32 if BY_BLOCK else 0)

    all_steps = gl.cdiv(N, 64 * GROUPS) * steps
    first = first_step_of(gl.program_id(0), all_steps)
    count = first_step_of(gl.program_id(0) + 1, all_steps) - first
    stages = (inputs, codes, block_scales, filled, emptied)
    share = (first // steps, first % steps, count, steps)
    scales, results = (x_scales, weight_scales), (out, partials, arrivals, M, N, all_steps)
    sources = ((x, x_scales, M), (weight, weight_scales, N), weights_settled)
    if GROUPS == 1:
        gl.warp_specialize(
            [(_multiply, (stages, share, scales, results, 0, BY_BLOCK)), (_fetch, (stages, share, sources))],
            [1],
            [REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (stages, share, scales, results, 0, BY_BLOCK)),
                (_multiply, (stages, share, scales, results, 1, BY_BLOCK)),
                (_fetch, (stages, share, sources)),
            ],
            [4, 1],
            [REGISTERS, REGISTERS],
        )


@gluon.jit
def _fetch(stages: gl.tuple, share: gl.tuple, sources: gl.tuple) -> None:
    x, weight, weights_settled = sources
    keep_filled(stages, share, weights_settled, _fetch_weights, weight, _fetch_inputs, x)


@gluon.jit
def _fetch_weights(
    stages: gl.tuple, stage: gl.tensor, source: gl.tuple, tile: gl.tensor, step: gl.tensor, steps: int
) -> None:
    inputs, codes, block_scales, filled, _ = stages
    weight, scales, N = source
    UNROLL: gl.constexpr = inputs.shape[0] // filled.shape[0]
    GROUPS: gl.constexpr = codes.shape[0] // inputs.shape[0]
    mbarrier.expect(filled.index(stage), UNROLL * 128 * (64 * GROUPS + inputs.shape[1]))
    for group in gl.static_range(GROUPS):
        first_n, first_box = (tile * GROUPS + group) * 64, (stage * GROUPS + group) * UNROLL
        for part in gl.static_range(UNROLL):
            block = step * UNROLL + part
            copy_box(weight, [first_n, block * 128], filled.index(stage), codes.index(first_box + part))
            if len(block_scales) > 0:
                n = gl.minimum(first_n + gl.arange(0, 64, _ONE_WARP), N - 1)
                copy_by_threads(block_scales[1].index(first_box + part), scales + n * steps * UNROLL + block)


@gluon.jit
def _fetch_inputs(stages: gl.tuple, stage: gl.tensor, source: gl.tuple, step: gl.tensor) -> None:
    """The copy engine reads rows past M as zeros."""
    inputs, _, block_scales, filled, _ = stages
    x, scales, M = source
    UNROLL: gl.constexpr = inputs.shape[0] // filled.shape[0]
    first_m = gl.program_id(1) * inputs.shape[1]
    for part in gl.static_range(UNROLL):
        block, box = step * UNROLL + part, stage * UNROLL + part
        copy_box(x, [first_m, block * 128], filled.index(stage), inputs.index(box))
        if len(block_scales) > 0:
            m = gl.minimum(first_m + gl.arange(0, inputs.shape[1], _ONE_WARP), M - 1)
            copy_by_threads(block_scales[0].index(box), scales + block * M + m)
    if len(block_scales) > 0:
        async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)


@gluon.jit
def _multiply(
    stages: gl.tuple,
    share: gl.tuple,
    scales: gl.tuple,
    results: gl.tuple,
    GROUP: gl.constexpr,
    BY_BLOCK: gl.constexpr,
) -> None:
    inputs, codes, block_scales, filled, emptied = stages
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
        if not BY_BLOCK:  # loaded now, they have arrived by the end of the tile
            n = (tile * GROUPS + GROUP) * 64 + gl.arange(0, 64, gl.SliceLayout(1, MMA))
            of_rows = gl.load(weight_scales + gl.minimum(n, N - 1))
            if BLOCK_M <= 64:
                of_tokens = _token_scales(x_scales, M, MMA)
        total = zeros
        for _index in range(length):
            mbarrier.wait(filled.index(stage), lap & 1)
            pending = hopper.warpgroup_mma_init(total)
            for part in gl.static_range(UNROLL):
                box, weight_box = stage * UNROLL + part, (stage * GROUPS + GROUP) * UNROLL + part
                weights, operand = codes.index(weight_box), inputs.index(box).permute((1, 0))
                if BY_BLOCK:
                    product = hopper.warpgroup_mma(weights, operand, zeros, use_acc=False, is_async=True)
                    of_block = block_scales[1].index(weight_box).load(gl.SliceLayout(1, MMA))
                    if BLOCK_M <= 64:
                        of_inputs = block_scales[0].index(box).load(gl.SliceLayout(0, MMA))
                    scaled = hopper.warpgroup_mma_wait(0, deps=[product]) * of_block[:, None]
                    if BLOCK_M > 64:
                        of_inputs = block_scales[0].index(box).load(gl.SliceLayout(0, MMA))
                    total += scaled * of_inputs[None, :]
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
