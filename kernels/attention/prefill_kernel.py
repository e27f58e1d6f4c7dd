"""Device code of attention for prompts on Hopper, after the design of FlashAttention 3.

A program takes 128 (token, head) pairs of one row. One group of warps gathers keys and values into a ring of
slots, from the last block to the first, and two groups multiply 64 pairs each.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from servetune.kernels.launch.gluon import as_left_operand, barrier, copy_by_threads, release

PAIRS, _KEYS = gl.constexpr(128), gl.constexpr(128)  # of a program, and of a slot
_SLOTS = gl.constexpr(6)  # all that fit, which rows that decode need to keep the memory busy
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit(do_not_specialize=["row_count", "table_stride"])
def prefill_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    out: gl.tensor,
    query_starts: gl.tensor,
    context_lengths: gl.tensor,
    page_table: gl.tensor,
    row_count: int,
    table_stride: int,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    SCALE: gl.constexpr,
) -> None:
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    staged = gl.allocate_shared_memory(queries.dtype.element_ty, [2, PAIRS // 2, DIM], SHARED)
    slots = gl.allocate_shared_memory(queries.dtype.element_ty, [_SLOTS, _KEYS, DIM], SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_SLOTS):
        mbarrier.init(filled.index(slot), count=128)  # each gathering thread
        mbarrier.init(emptied.index(slot), count=2)

    block = gl.num_programs(0) - 1 - gl.program_id(0)  # late queries have the most keys, so they start first
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    row = _row_of(block, query_starts, row_count, GROUP)
    start = gl.load(query_starts + row)
    query_length = gl.load(query_starts + row + 1) - start
    cached = gl.load(context_lengths + row) - query_length
    first_pair = (block - start * GROUP // PAIRS - row) * PAIRS
    visible = cached + gl.minimum((first_pair + PAIRS - 1) // GROUP + 1, query_length)
    if first_pair < query_length * GROUP:
        ring, cache = (slots, filled, emptied), (keys, values, page_table + row * table_stride)
        work = (queries, out, staged), (start, query_length, cached, first_pair, visible)
        gl.warp_specialize(
            [
                (_attend, (ring, work, 0, KV_HEADS, GROUP, SCALE)),
                (_attend, (ring, work, 1, KV_HEADS, GROUP, SCALE)),
                (_gather, (ring, cache, visible, PAGE_STRIDE, PAGE_SIZE, KV_HEADS)),
            ],
            [4, 4],
            [224, 56],
        )


@gluon.jit
def _row_of(block: gl.tensor, query_starts: gl.tensor, row_count: int, GROUP: gl.constexpr) -> gl.tensor:
    """As `paged_kernel.row_of`, which Gluon cannot call."""
    lanes = gl.arange(0, 128, gl.BlockedLayout([4], [32], [4], [0]))
    reached = lanes * 0
    for first in range(0, row_count, 128):
        row = first + lanes
        start = gl.load(query_starts + row, mask=row < row_count, other=0)
        reached += ((row < row_count) & (start * GROUP // PAIRS + row <= block)).to(gl.int32)
    return gl.sum(reached, 0) - 1


@gluon.jit
def _gather(
    ring: gl.tuple,
    cache: gl.tuple,
    visible: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Fill 2i of the ring holds the keys of the i-th block from the end, and fill 2i + 1 its values."""
    slots, filled, emptied = ring
    keys, values, pages = cache
    DIM: gl.constexpr = slots.shape[2]
    channel = gl.program_id(1) * DIM + gl.arange(0, DIM, gl.SliceLayout(0, _BY_ROWS))
    blocks = gl.cdiv(visible, _KEYS)
    for index in range(blocks):
        position = (blocks - 1 - index) * _KEYS + gl.arange(0, _KEYS, gl.SliceLayout(1, _BY_ROWS))
        # Past the end, the last key stands in: memory that was never written may hold NaN.
        source = gl.minimum(position, visible - 1).to(gl.uint32)
        page = gl.load(pages + source // PAGE_SIZE)
        token = page.to(gl.int64) * PAGE_STRIDE + source % PAGE_SIZE * (KV_HEADS * DIM)
        for part in gl.static_range(2):
            fill = 2 * index + part
            mbarrier.wait(emptied.index(fill % _SLOTS), (fill // _SLOTS + 1) & 1)
            whole = values if part else keys
            copy_by_threads(slots.index(fill % _SLOTS), whole + token[:, None] + channel[None, :])
            async_copy.mbarrier_arrive(filled.index(fill % _SLOTS), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _attend(
    ring: gl.tuple,
    work: gl.tuple,
    HALF: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    SCALE: gl.constexpr,
) -> None:
    buffers, stretch = work
    queries, out, staged = buffers
    start, query_length, cached, first_pair, visible = stretch
    DIM: gl.constexpr = staged.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    q, first_pair = staged.index(HALF), first_pair + HALF * (PAIRS // 2)
    offsets, live = _places(start, query_length, first_pair, KV_HEADS, GROUP, DIM)
    q.store(gl.load(queries + offsets, mask=live, other=0.0))
    hopper.fence_async_shared()
    barrier()

    blocks, pair = gl.cdiv(visible, _KEYS), gl.arange(0, PAIRS // 2, gl.SliceLayout(1, _SCORES))
    last_seen = cached + (first_pair + pair) // GROUP - (blocks - 1) * _KEYS  # counted within the last block
    _await(ring, 0)
    scores = hopper.warpgroup_mma_wait(0, deps=[_scores(q, ring, 0)])
    _release(ring, 0)
    # A finite peak, since a query may see no key of the last block.
    peak = gl.full([PAIRS // 2], -1e30, gl.float32, gl.SliceLayout(1, _SCORES))
    weights, peak, mass, decay = _softmax_step(_masked(scores, last_seen), peak, gl.zeros_like(peak), SCALE)
    _await(ring, 1)
    state = _packed(weights), peak, mass, decay, gl.zeros((PAIRS // 2, DIM), gl.float32, SUMS)
    masked = gl.maximum(blocks - (cached + first_pair // GROUP + 1) // _KEYS, 1)
    for index in range(1, masked):
        state = _step(q, ring, index, last_seen + index * _KEYS, state, SCALE)
    for index in range(masked, blocks):
        state = _step(q, ring, index, None, state, SCALE)
    shares, _, mass, decay, total = state
    total = hopper.warpgroup_mma(
        as_left_operand(shares, SUMS), _slot(ring, 2 * blocks - 1), _times(total, decay)
    )

    # Through shared memory, for stores of 16 bytes.
    q.store(_times(total, 1 / mass).to(q.dtype))
    barrier()
    offsets, live = _places(start, query_length, first_pair, KV_HEADS, GROUP, DIM)
    gl.store(out + offsets, q.load(_BY_ROWS), mask=live)


@gluon.jit
def _step(
    q: gl.shared_memory_descriptor,
    ring: gl.tuple,
    index: gl.tensor,
    last_seen: gl.tensor,
    state: gl.tuple,
    SCALE: gl.constexpr,
) -> gl.tuple:
    """A block's scores, with the values of the block before it. The other group's softmax runs meanwhile.

    Overlapping a group's own softmax as well, or making the groups take strict turns, measures slower.
    """
    shares, peak, mass, decay, total = state
    SUMS: gl.constexpr = total.type.layout
    _await(ring, 2 * index)
    pending_scores = _scores(q, ring, 2 * index)
    pending_total = hopper.warpgroup_mma(
        as_left_operand(shares, SUMS), _slot(ring, 2 * index - 1), _times(total, decay), is_async=True
    )
    scores, total = hopper.warpgroup_mma_wait(0, deps=[pending_scores, pending_total])
    _release(ring, 2 * index - 1)
    _release(ring, 2 * index)
    if last_seen is not None:
        scores = _masked(scores, last_seen)
    weights, peak, mass, decay = _softmax_step(scores, peak, mass, SCALE)
    _await(ring, 2 * index + 1)
    return _packed(weights), peak, mass, decay, total


@gluon.jit
def _times(total: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def _scores(q: gl.shared_memory_descriptor, ring: gl.tuple, fill: gl.tensor) -> gl.tensor:
    unused = gl.zeros((PAIRS // 2, _KEYS), gl.float32, _SCORES)
    return hopper.warpgroup_mma(q, _slot(ring, fill).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _masked(scores: gl.tensor, last_seen: gl.tensor) -> gl.tensor:
    key = gl.arange(0, _KEYS, gl.SliceLayout(0, _SCORES))
    return gl.where(key[None, :] <= last_seen[:, None], scores, float("-inf"))


@gluon.jit
def _softmax_step(scores: gl.tensor, peak: gl.tensor, mass: gl.tensor, SCALE: gl.constexpr) -> gl.tuple:
    new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
    weights, decay = gl.exp2(scores * SCALE - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, new_peak, mass * decay + gl.sum(weights, 1), decay


@gluon.jit
def _packed(weights: gl.tensor) -> gl.tensor:
    """Two bf16 values to a word. The compiler would take a loop's bf16 values apart at every turn."""
    low, high = gl.split(weights.reshape(PAIRS // 2, _KEYS // 2, 2))
    return gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def _places(
    start: gl.tensor,
    query_length: gl.tensor,
    first_pair: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
) -> gl.tuple:
    """Of 64 pairs in the queries and in the result, and which of them exist."""
    pair = first_pair + gl.arange(0, PAIRS // 2, gl.SliceLayout(1, _BY_ROWS))
    head = ((start + pair // GROUP).to(gl.int64) * KV_HEADS + gl.program_id(1)) * GROUP + pair % GROUP
    channel = gl.arange(0, DIM, gl.SliceLayout(0, _BY_ROWS))
    return head[:, None] * DIM + channel[None, :], (pair < query_length * GROUP)[:, None]


@gluon.jit
def _slot(ring: gl.tuple, fill: gl.tensor) -> gl.shared_memory_descriptor:
    return ring[0].index(fill % _SLOTS)


@gluon.jit
def _await(ring: gl.tuple, fill: gl.tensor) -> None:
    mbarrier.wait(ring[1].index(fill % _SLOTS), fill // _SLOTS & 1)


@gluon.jit
def _release(ring: gl.tuple, fill: gl.tensor) -> None:
    release(ring[2].index(fill % _SLOTS), True)
