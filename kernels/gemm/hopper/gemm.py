"""out[M, N] = x[M, K] @ weight[N, K]^T: the launcher, the kernel, and the warps that multiply."""

from functools import cache
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.hopper.operands import (
    inputs_for_mma,
    rows_in_order,
    weights_for_mma,
    weights_for_wgmma,
)
from servetune.kernels.gemm.hopper.output import finish
from servetune.kernels.gemm.hopper.ring import advanced, fetch, first_step_of, open_barriers
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.launch.gluon import release
from servetune.kernels.shapes.gemm import Shape


def launch(x: torch.Tensor, weight: Mxfp8, out: torch.Tensor, tile: Tile, warmup: bool) -> None:
    shape = Shape(len(out), out.shape[1], weight.shape[1])
    rows, columns = tile.blocks(shape)
    programs = tile.programs(shape, describe_gpu(out.device))
    # Few rows of x go to mma.sync, where all warps work as one group. wgmma's groups have four warps each.
    few = tile.block_m <= 16
    groups = 1 if few else tile.warps // 4
    # Unshared tiles pass these too, so that one compiled kernel serves every K and split.
    parts = 1 if programs == columns else rows * programs * groups
    partials = out.new_empty(parts, tile.block_n // groups, tile.block_m, dtype=torch.float32)
    # A graph's weights are constants. Outside one, the kernel before this may still be writing them.
    settled = out.is_cuda and torch.cuda.is_current_stream_capturing()
    ring_gemm.run(
        boxes(x, tile.block_m),
        boxes(weight.elements.view(torch.int32 if few else torch.uint16), tile.block_n // groups),
        *(weight.scales.view(torch.int32), out, partials, arrival_counters(parts, out.device)),
        *(shape.m, shape.n, shape.steps // tile.unroll, int(settled), groups, tile.unroll, tile.stages),
        grid=(programs, rows),
        warmup=warmup,
        num_warps=tile.warps // groups,
        # Fewer than there are, where that will do, so that the next small kernel can start beside this one.
        maxnreg=168 if groups > 1 else 96,
        launch_pdl=True,
    )


def boxes(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
    """How the copy engine cuts up `matrix`: in boxes that are 128 bytes wide."""
    return TensorDescriptor.from_tensor(
        matrix, [rows, 128 // matrix.itemsize], _swizzled(8 * matrix.itemsize)
    )


@cache
def _swizzled(bits: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits)


@gluon.jit(do_not_specialize=["M", "steps", "weights_settled"])
def ring_gemm(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    M: int,
    N: int,
    steps: int,
    weights_settled: int,
    GROUPS: gl.constexpr,
    UNROLL: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = x.block_type.shape[0]
    ROWS: gl.constexpr = weight.block_type.shape[0]
    BOXES: gl.constexpr = STAGES * UNROLL * GROUPS
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES * UNROLL * 2, BLOCK_M, 64], x.layout)
    codes = gl.allocate_shared_memory(weight.dtype, [BOXES, ROWS, weight.block_type.shape[1]], weight.layout)
    words = gl.allocate_shared_memory(gl.int32, [BOXES, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    open_barriers(filled, emptied, GROUPS, 32)

    all_steps = gl.cdiv(N, ROWS * GROUPS) * steps
    first = first_step_of(gl.program_id(0), all_steps)
    count = first_step_of(gl.program_id(0) + 1, all_steps) - first
    stages, share = (inputs, codes, words, filled, emptied), (first // steps, first % steps, count, steps)
    sources, results = (x, weight, scales, N, weights_settled), (out, partials, arrivals, M, N, all_steps)
    if BLOCK_M <= 16:
        gl.warp_specialize(
            [(_multiply_few, (stages, share, results)), (fetch, (stages, share, sources))], [1], [32]
        )
    elif GROUPS == 1:
        gl.warp_specialize(
            [(_multiply, (stages, share, results, 0)), (fetch, (stages, share, sources))], [1], [32]
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (stages, share, results, 0)),
                (_multiply, (stages, share, results, 1)),
                (fetch, (stages, share, sources)),
            ],
            [4, 1],
            [192, 120],  # ptxas serialises wgmma unless it fits the fewest registers that any worker holds
        )


@gluon.jit
def _multiply_few(stages: gl.tuple, share: gl.tuple, results: gl.tuple) -> None:
    """The two halves of a box have their own sums, so that neither waits for the other's products."""
    inputs, codes, words, filled, emptied = stages
    tile, step, count, steps = share
    STAGES: gl.constexpr = filled.shape[0]
    UNROLL: gl.constexpr = codes.shape[0] // STAGES
    ROWS: gl.constexpr = codes.shape[1]
    BLOCK_M: gl.constexpr = inputs.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    lap, stage = 0, 0
    while count > 0:
        length = gl.minimum(count, steps - step)
        low, high = gl.zeros((ROWS, BLOCK_M), gl.float32, MMA), gl.zeros((ROWS, BLOCK_M), gl.float32, MMA)
        for _index in range(length):
            mbarrier.wait(filled.index(stage), lap & 1)
            for part in gl.static_range(UNROLL):
                box = stage * UNROLL + part
                weights = weights_for_mma(codes.index(box), words.index(box), 0, MMA)
                low = hopper.mma_v2(weights, inputs_for_mma(inputs.index(2 * box), MMA), low)
                weights = weights_for_mma(codes.index(box), words.index(box), 1, MMA)
                high = hopper.mma_v2(weights, inputs_for_mma(inputs.index(2 * box + 1), MMA), high)
            hopper.fence_async_shared()  # or the copy engine overwrites the stage under loads still in flight
            release(emptied.index(stage), True)
            lap, stage = advanced(lap, stage, STAGES)
        finish(rows_in_order(low + high), results, (tile, step, length, steps), 0, 1)
        count, tile, step = count - length, tile + 1, 0


@gluon.jit
def _multiply(stages: gl.tuple, share: gl.tuple, results: gl.tuple, GROUP: gl.constexpr) -> None:
    """Half a box is widened while the tensor cores work on the half before. Groups keep their own pace."""
    inputs, codes, words, filled, emptied = stages
    tile, step, count, steps = share
    STAGES: gl.constexpr = filled.shape[0]
    UNROLL: gl.constexpr = inputs.shape[0] // (2 * STAGES)
    GROUPS: gl.constexpr = 2 * codes.shape[0] // inputs.shape[0]
    BLOCK_M: gl.constexpr = inputs.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    lap, stage, before = 0, 0, 0
    while count > 0:
        length = gl.minimum(count, steps - step)
        total = hopper.warpgroup_mma_init(gl.zeros((64, BLOCK_M), gl.float32, MMA))
        for index in range(length):
            mbarrier.wait(filled.index(stage), lap & 1)
            for half in gl.static_range(2 * UNROLL):
                box = (stage * GROUPS + GROUP) * UNROLL + half // 2
                weights = weights_for_wgmma(codes.index(box), words.index(box), half % 2, MMA)
                operand = inputs.index(stage * 2 * UNROLL + half).permute((1, 0))
                total = hopper.warpgroup_mma(weights, operand, total, is_async=True)
                total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
                if half == 0:  # the last product of the step before is now done, and so are its loads
                    release(emptied.index(before), index > 0)
            before = stage
            lap, stage = advanced(lap, stage, STAGES)
        summed = hopper.warpgroup_mma_wait(0, deps=[total])
        release(emptied.index(before), True)
        finish(summed, results, (tile, step, length, steps), GROUP, GROUPS)
        count, tile, step = count - length, tile + 1, 0
