"""Causal attention over a paged KV cache, for rows of any query length and any GQA group."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.gemm_tiles import Gpu
from servetune.kernels.launch import (
    arrival_counters,
    arrives_last,
    await_earlier_kernels,
    chaining,
    describe_gpu,
)
from servetune.kernels.mxfp8 import round_trip, rounded_if

_MOST_SPLITS = 32
_SHORTEST_SPLIT = 128  # keys; below this, merging costs more than splitting saves


@dataclass(frozen=True)
class PagedRows:
    """Where each row's queries and keys are. A row's queries are the last tokens of its context."""

    query_starts: torch.Tensor  # int32 [rows + 1], into the step's tokens
    context_lengths: torch.Tensor  # int32 [rows], this step's tokens included
    page_table: torch.Tensor  # int32 [rows, pages]


@dataclass(frozen=True)
class AttentionTile:
    block_q: int  # (token, head) pairs of one row that share a KV head
    block_kv: int
    splits: int  # programs that may share the keys of one block of queries
    warps: int
    stages: int


def paged_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows, to_mxfp8: bool = False
) -> torch.Tensor:
    """Queries and result are [tokens, heads, dim]; keys and values are [pages, page size, KV heads, dim].

    `to_mxfp8` rounds the result, in blocks that run along all of a token's heads.
    """
    if queries.is_cuda:
        tile = attention_tile(queries, keys, rows, describe_gpu(queries.device))
        fused = to_mxfp8 and queries.shape[2] % 32 == 0
        out = paged_attention_triton(queries, keys, values, rows, tile, fused)
    else:
        out, fused = paged_attention_reference(queries, keys, values, rows), False
    return round_trip(out.flatten(1)).view_as(out) if to_mxfp8 and not fused else out


def paged_attention_reference(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows
) -> torch.Tensor:
    out = queries.new_empty(queries.shape)
    starts = rows.query_starts.tolist()
    for row, length in enumerate(rows.context_lengths.tolist()):
        start, end = starts[row], starts[row + 1]
        if start == end:
            continue
        pages = rows.page_table[row, : math.ceil(length / keys.shape[1])]
        k, v = (
            cache.index_select(0, pages).flatten(0, 1)[:length].to(queries.dtype) for cache in (keys, values)
        )
        positions = torch.arange(length, device=queries.device)
        visible = positions[None, :] <= positions[length - (end - start) :, None]
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries[start:end], k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        out[start:end] = attended[0].transpose(0, 1)
    return out


def attention_tile(queries: torch.Tensor, keys: torch.Tensor, rows: PagedRows, gpu: Gpu) -> AttentionTile:
    """From shapes alone, since a graph replays one launch at every context length."""
    tokens, heads, dim = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    row_count, pages = rows.page_table.shape
    pairs = tokens * heads // kv_heads
    roomy = triton.next_power_of_2(dim) * queries.element_size() <= 256 and gpu.shared_bytes > 128 << 10
    fp8 = keys.element_size() == 1
    if roomy and pairs > 256 * row_count:
        return AttentionTile(128, 128 if fp8 else 64, splits=1, warps=8, stages=2 if fp8 else 5)
    block_q = 16 if pairs <= 16 * row_count else 64
    to_fill_gpu = (2 if fp8 else 3) * gpu.multiprocessors // (max(row_count, pairs // block_q) * kv_heads)
    splits = max(1, min(to_fill_gpu, pages * page_size // _SHORTEST_SPLIT, _MOST_SPLITS))
    if not roomy:
        return AttentionTile(block_q, 32, splits, warps=4, stages=2)
    if block_q == 64:
        return AttentionTile(block_q, 64, splits, warps=4, stages=5)
    # Few programs need long steps to keep the memory busy, and many need room for each other.
    return AttentionTile(block_q, 128 if fp8 or splits > 1 else 64, splits, warps=4, stages=5 if fp8 else 3)


def paged_attention_triton(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rows: PagedRows,
    tile: AttentionTile,
    to_mxfp8: bool = False,
) -> torch.Tensor:
    tokens, heads, dim = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    group, row_count = heads // kv_heads, len(rows.context_lengths)
    padded_dim = max(32, triton.next_power_of_2(dim))
    blocks = tokens * group // tile.block_q + row_count
    out = queries.new_empty(queries.shape)
    partials = arrivals = None
    if tile.block_q < 128:  # with one split too, so that the size of a batch never selects a new kernel
        shared = blocks * kv_heads if tile.splits > 1 else 1
        partials = out.new_empty(shared, tile.splits, tile.block_q * (padded_dim + 1), dtype=torch.float32)
        arrivals = arrival_counters(shared, out.device)
    _attention_kernel[(blocks, kv_heads, tile.splits)](
        *(queries.contiguous(), keys, values, out, partials, arrivals),
        *(rows.query_starts, rows.context_lengths, rows.page_table, row_count, rows.page_table.stride(0)),
        PAGE_STRIDE=keys.stride(0),
        PAGE_SIZE=page_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        BLOCK_Q=tile.block_q,
        BLOCK_KV=tile.block_kv,
        SHORTEST_SPLIT=_SHORTEST_SPLIT,
        TO_MXFP8=to_mxfp8,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chaining(out.device),
    )
    return out


@triton.jit(do_not_specialize=["row_count", "table_stride"])
def _attention_kernel(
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
    row = _row_of(block, query_starts, row_count, GROUP, BLOCK_Q)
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
    q = tl.load(queries + query_offsets, mask=live, other=0.0)
    if keys.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # one instruction turns FP8 into float16, and several into bfloat16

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
            parts, splits = _store_split(peak, mass, total, live_pair, partials), tl.cdiv(visible, share)
            if arrives_last(arrivals + block * KV_HEADS + kv_head, splits):
                _store_result(
                    out + query_offsets, _merged(parts, splits, live_pair, PADDED_DIM), live, TO_MXFP8
                )
            return
    _store_result(out + query_offsets, total / mass[:, None], live, TO_MXFP8)


@triton.jit
def _store_result(target: tl.tensor, result: tl.tensor, live: tl.tensor, TO_MXFP8: tl.constexpr) -> None:
    tl.store(target, rounded_if(TO_MXFP8, result.to(target.dtype.element_ty)), mask=live)


@triton.jit
def _row_of(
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
    peak, mass, total = state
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
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, total


@triton.jit
def _store_split(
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
def _merged(parts: tl.tensor, splits: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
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
