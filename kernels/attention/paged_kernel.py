"""Device code of paged attention."""

import triton
import triton.language as tl

from servetune.kernels.formats.mxfp8 import rounded_if
from servetune.kernels.launch.chaining import arrives_last, await_earlier_kernels


@triton.jit(do_not_specialize=["row_count", "table_stride"])
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    page_table: tl.tensor,
    row_count: int,
    table_stride: int,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    TO_MXFP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one block of queries, and one split of the keys that they see."""
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries have the most keys, so they start first
    kv_head, split = tl.program_id(1), tl.program_id(2)
    await_earlier_kernels(CHAINED)
    row = row_of(block, query_starts, row_count, GROUP, BLOCK_Q)
    start = tl.load(query_starts + row)
    query_length = tl.load(query_starts + row + 1) - start
    cached = tl.load(context_lengths + row) - query_length
    first_pair = (block - start * GROUP // BLOCK_Q - row) * BLOCK_Q
    visible = cached + tl.minimum((first_pair + BLOCK_Q - 1) // GROUP + 1, query_length)
    share = tl.cdiv(tl.maximum(tl.cdiv(visible, tl.num_programs(2)), SHORTEST_SPLIT), BLOCK_KV) * BLOCK_KV
    begin = split * share
    if first_pair >= query_length * GROUP or begin >= visible:
        return

    pair = first_pair + tl.arange(0, BLOCK_Q)
    d = tl.arange(0, PADDED_DIM)
    head = ((start + pair // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP
    query_offsets = head[:, None] * DIM + d[None, :]
    live_pair = pair < query_length * GROUP
    live = live_pair[:, None] & (d[None, :] < DIM)
    q = in_type_for(keys, tl.load(queries + query_offsets, mask=live, other=0.0))

    # A finite peak, since a query may see no key of this split.
    peak = tl.full((BLOCK_Q,), -1e30, tl.float32)
    state = peak, tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q, PADDED_DIM), tl.float32)
    cache = keys + kv_head * DIM, values + kv_head * DIM, page_table + row * table_stride
    query_position, end = cached + pair // GROUP, tl.minimum(begin + share, visible)
    if partials is None:  # a long prompt: most keys lie before every query, and need no mask
        begin = (cached + first_pair // GROUP) // BLOCK_KV * BLOCK_KV
        state = _attend(
            q, None, cache, 0, begin, state, PAGE_STRIDE, PAGE_SIZE, KV_HEADS, DIM, SCALE, BLOCK_KV
        )
    peak, mass, total = _attend(
        q, query_position, cache, begin, end, state, PAGE_STRIDE, PAGE_SIZE, KV_HEADS, DIM, SCALE, BLOCK_KV
    )
    if partials is not None:  # noqa: SIM102 (this condition is settled at compile time)
        if share < visible:
            parts, splits = store_split(peak, mass, total, live_pair, partials), tl.cdiv(visible, share)
            if arrives_last(arrivals + block * KV_HEADS + kv_head, splits):
                _store_result(
                    out + query_offsets, merged(parts, splits, live_pair, PADDED_DIM), live, TO_MXFP8
                )
            return
    _store_result(out + query_offsets, total / mass[:, None], live, TO_MXFP8)


@triton.jit
def in_type_for(keys: tl.tensor, q: tl.tensor) -> tl.tensor:
    if keys.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # one instruction turns FP8 into float16, and several into bfloat16
    return q


@triton.jit
def _store_result(target: tl.tensor, result: tl.tensor, live: tl.tensor, TO_MXFP8: tl.constexpr) -> None:
    tl.store(target, rounded_if(TO_MXFP8, result.to(target.dtype.element_ty)), mask=live)


@triton.jit
def row_of(
    block: tl.tensor, query_starts: tl.tensor, row_count: int, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr
) -> tl.tensor:
    """Row r owns the blocks from query_starts[r] * GROUP // BLOCK_Q + r on, which is always enough."""
    reached = tl.zeros((128,), tl.int32)
    for first in range(0, row_count, 128):
        row = first + tl.arange(0, 128)
        start = tl.load(query_starts + row, mask=row < row_count, other=0)
        reached += ((row < row_count) & (start * GROUP // BLOCK_Q + row <= block)).to(tl.int32)
    return tl.sum(reached) - 1


@triton.jit
def _attend(
    q: tl.tensor,
    query_position: tl.tensor,
    cache: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    state: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_KV: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the keys from `begin` to `end` to a running softmax. With no positions, all are visible."""
    keys, values, pages = cache
    d = tl.arange(0, q.shape[1])
    for first in range(begin, end, BLOCK_KV):
        position = first + tl.arange(0, BLOCK_KV)
        # Past the end, the last key stands in: memory that was never written may hold NaN.
        source = (position if query_position is None else tl.minimum(position, end - 1)).to(tl.uint32)
        page = tl.load(pages + source // PAGE_SIZE)
        token = page.to(tl.int64) * PAGE_STRIDE + source % PAGE_SIZE * (KV_HEADS * DIM)
        offsets = token[:, None] + d[None, :]
        k = tl.load(keys + offsets, mask=d[None, :] < DIM, other=0.0).to(q.dtype)
        v = tl.load(values + offsets, mask=d[None, :] < DIM, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if query_position is not None:
            scores = tl.where(position[None, :] <= query_position[:, None], scores, float("-inf"))
        state = softmax_step(scores, v, state, SCALE)
    return state


@triton.jit
def softmax_step(
    scores: tl.tensor, v: tl.tensor, state: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak, mass, total = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    return new_peak, mass, tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")


@triton.jit
def store_split(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, live: tl.tensor, partials: tl.tensor
) -> tl.tensor:
    """Stores each pair's weighted mean, then their log masses. Returns where the first split has its own."""
    PAIRS: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    shared = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    parts = partials + shared * tl.num_programs(2) * (PAIRS * (WIDTH + 1))
    part, pair = parts + tl.program_id(2) * (PAIRS * (WIDTH + 1)), tl.arange(0, PAIRS)
    mass = tl.maximum(mass, 1e-30)
    tl.store(
        part + pair[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], total / mass[:, None], mask=live[:, None]
    )
    tl.store(part + PAIRS * WIDTH + pair, peak + tl.log2(mass), mask=live)
    return parts


@triton.jit
def merged(parts: tl.tensor, splits: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The mean over all splits, always summed in the same order."""
    PAIRS: tl.constexpr = live.shape[0]
    TOGETHER: tl.constexpr = 64 // PAIRS  # splits whose loads are in flight at once
    pair, d = tl.arange(0, PAIRS)[:, None], tl.arange(0, WIDTH)[None, :]
    peak, mass = tl.full((PAIRS, 1), -1e30, tl.float32), tl.zeros((PAIRS, 1), tl.float32)
    total = tl.zeros((PAIRS, WIDTH), tl.float32)
    for first in range(0, splits, TOGETHER):
        for ahead in tl.static_range(TOGETHER):
            part, stored = (
                parts + (first + ahead) * (PAIRS * (WIDTH + 1)),
                live[:, None] & (pair * 0 + first + ahead < splits),
            )
            log_mass = tl.load(part + PAIRS * WIDTH + pair, stored, -1e30, cache_modifier=".cg")
            mean = tl.load(part + pair * WIDTH + d, stored, 0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, log_mass)
            weight, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
            peak, mass, total = new_peak, mass * decay + weight, total * decay + mean * weight
    return total / mass
