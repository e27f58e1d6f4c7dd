"""Device code of sparse attention. A block of keys is read in pieces of BLOCK_KV."""

import triton
import triton.language as tl

from servetune.kernels.attention.paged_kernel import in_type_for, merged, row_of, softmax_step, store_split
from servetune.kernels.launch.chaining import arrives_last, await_earlier_kernels


@triton.jit(do_not_specialize=["row_count", "table_stride", "most_blocks"])
def block_scores_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    page_table: tl.tensor,
    row_count: int,
    table_stride: int,
    most_blocks: int,
    HEADS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes some (token, head) pairs of one row, and a share of the blocks that they see."""
    await_earlier_kernels(CHAINED)
    row = row_of(tl.program_id(0), query_starts, row_count, HEADS, BLOCK_Q)
    start = tl.load(query_starts + row)
    query_length = tl.load(query_starts + row + 1) - start
    cached = tl.load(context_lengths + row) - query_length
    first_pair = (tl.program_id(0) - start * HEADS // BLOCK_Q - row) * BLOCK_Q
    if first_pair >= query_length * HEADS:
        return
    visible = cached + tl.minimum((first_pair + BLOCK_Q - 1) // HEADS + 1, query_length)
    pair, d = first_pair + tl.arange(0, BLOCK_Q), tl.arange(0, PADDED_DIM)[None, :]
    live, place = pair < query_length * HEADS, start.to(tl.int64) * HEADS + pair
    q = in_type_for(keys, tl.load(queries + place[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0))
    blocks, share, shares = tl.cdiv(visible, BLOCK), tl.program_id(1), tl.num_programs(1)
    for block in range(share * blocks // shares, (share + 1) * blocks // shares):
        best = tl.full((BLOCK_KV, BLOCK_Q), float("-inf"), tl.float32)
        last = tl.minimum((block + 1) * BLOCK, visible) - 1
        for piece in tl.static_range((BLOCK + BLOCK_KV - 1) // BLOCK_KV):
            position = tl.minimum(block * BLOCK + piece * BLOCK_KV + tl.arange(0, BLOCK_KV), last)
            token = _addresses(page_table + row * table_stride, position, PAGE_STRIDE, PAGE_SIZE, DIM)
            k = tl.load(keys + token[:, None] + d, d < DIM, 0.0).to(q.dtype)
            products = tl.dot(k, tl.trans(q), input_precision="ieee")
            seen = position[:, None] <= (cached + pair // HEADS)[None, :]
            best = tl.maximum(best, tl.where(seen, products, float("-inf")))
        tl.store(scores + place * most_blocks + block, tl.max(best, 0), mask=live)


@triton.jit(do_not_specialize=["most_blocks"])
def top_blocks_kernel(
    scores: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    most_blocks: int,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    LOCAL: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    place, block = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, WIDTH)
    await_earlier_kernels(CHAINED)
    own = tl.load(positions + tl.program_id(0)) // BLOCK
    merits = tl.load(scores + place * most_blocks + block, block <= own, float("-inf"))
    merits = tl.where((block <= own) & (block > own - LOCAL), float("inf"), merits)
    for turn in range(tl.minimum(own + 1, TOP_K)):
        best = tl.min(tl.where(merits == tl.max(merits), block, own))  # a NaN cannot lead past the context
        tl.store(chosen + place * TOP_K + turn, best)
        merits = tl.where(block == best, float("-inf"), merits)


@triton.jit(do_not_specialize=["table_stride"])
def sparse_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    chosen: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one token's query heads that share a KV head, and a share of their chosen blocks."""
    PIECES: tl.constexpr = (BLOCK + BLOCK_KV - 1) // BLOCK_KV
    token, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    place, member = token.to(tl.int64) * KV_HEADS + kv_head, tl.arange(0, BLOCK_Q)
    d = tl.arange(0, PADDED_DIM)[None, :]
    offsets, live = (place * GROUP + member)[:, None] * DIM + d, (member < GROUP)[:, None] & (d < DIM)
    await_earlier_kernels(CHAINED)
    own, pages = tl.load(positions + token), page_table + tl.load(token_rows + token) * table_stride
    q = in_type_for(keys, tl.load(queries + offsets, mask=live, other=0.0))
    peak = tl.full((BLOCK_Q,), -1e30, tl.float32)  # finite, since a split may have no key
    state = peak, tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q, PADDED_DIM), tl.float32)
    # In a register, the blocks spare the loop's loads a second level of indirection.
    turn, kept = tl.arange(0, PADDED_TOP_K), tl.minimum(own // BLOCK + 1, TOP_K)
    blocks = tl.load(chosen + place * TOP_K + turn, turn < kept, 0)
    for piece in range(split * kept * PIECES // splits, (split + 1) * kept * PIECES // splits):
        first = tl.sum(tl.where(turn == piece // PIECES, blocks, 0)) * BLOCK
        position = first + piece % PIECES * BLOCK_KV + tl.arange(0, BLOCK_KV)
        last = tl.minimum(first + BLOCK - 1, own)
        # Past the end, the last key stands in: memory that was never written may hold NaN.
        source = _addresses(pages, tl.minimum(position, last), PAGE_STRIDE, PAGE_SIZE, KV_HEADS * DIM)
        k = tl.load(keys + kv_head * DIM + source[:, None] + d, d < DIM, 0.0).to(q.dtype)
        v = tl.load(values + kv_head * DIM + source[:, None] + d, d < DIM, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        state = softmax_step(tl.where(position[None, :] <= last, scores, float("-inf")), v, state, SCALE)
    peak, mass, total = state
    if splits == 1:
        tl.store(out + offsets, total / mass[:, None], mask=live)
    else:
        parts = store_split(peak, mass, total, member < GROUP, partials)
        if arrives_last(arrivals + place, splits):
            tl.store(out + offsets, merged(parts, splits, member < GROUP, PADDED_DIM), mask=live)


@triton.jit
def _addresses(
    pages: tl.tensor,
    positions: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKEN: tl.constexpr,
) -> tl.tensor:
    positions = positions.to(tl.uint32)
    return tl.load(pages + positions // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE + positions % PAGE_SIZE * TOKEN
