"""Causal attention over a paged KV cache, for rows of any query length and any GQA group."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class PagedRows:
    """Where each row's queries and keys are. A row's queries are the last tokens of its context."""

    query_starts: torch.Tensor  # int32 [rows + 1], into the step's tokens
    context_lengths: torch.Tensor  # int32 [rows], this step's tokens included
    page_table: torch.Tensor  # int32 [rows, pages]


def paged_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows
) -> torch.Tensor:
    """Queries and result are [tokens, heads, dim]; keys and values are [pages, page size, KV heads, dim]."""
    attend = paged_attention_triton if queries.is_cuda else paged_attention_reference
    return attend(queries, keys, values, rows)


def paged_attention_reference(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows
) -> torch.Tensor:
    out = queries.new_empty(queries.shape)
    starts = rows.query_starts.tolist()
    for row, length in enumerate(rows.context_lengths.tolist()):
        start, end = starts[row], starts[row + 1]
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


def paged_attention_triton(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows
) -> torch.Tensor:
    tokens, heads, dim = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    group, row_count = heads // kv_heads, len(rows.context_lengths)
    block_q = 16 if tokens * group <= 16 * row_count else 64
    padded_dim = max(16, triton.next_power_of_2(dim))
    out = queries.new_empty(queries.shape)
    _attention_kernel[(tokens * group // block_q + row_count, kv_heads)](
        *(queries.contiguous(), keys, values, out),
        *(rows.query_starts, rows.context_lengths, rows.page_table, row_count, rows.page_table.stride(0)),
        PAGE_STRIDE=keys.stride(0),
        PAGE_SIZE=page_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        BLOCK_Q=block_q,
        BLOCK_KV=64 if padded_dim * queries.element_size() <= 256 else 32,
        num_stages=3 if padded_dim * queries.element_size() <= 256 else 2,
    )
    return out


@triton.jit(do_not_specialize=["row_count", "table_stride"])
def _attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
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
) -> None:
    """A program takes BLOCK_Q (token, head) pairs of one row that share a KV head."""
    program, kv_head = tl.program_id(0), tl.program_id(1)
    # Row r owns the programs from query_starts[r] * GROUP // BLOCK_Q + r on, which is always enough.
    row = tl.full((), 0, tl.int32)
    beyond = row + row_count
    while beyond - row > 1:
        middle = (row + beyond) // 2
        reached = tl.load(query_starts + middle) * GROUP // BLOCK_Q + middle <= program
        row = tl.where(reached, middle, row)
        beyond = tl.where(reached, beyond, middle)
    start = tl.load(query_starts + row)
    query_length = tl.load(query_starts + row + 1) - start
    first_pair = (program - start * GROUP // BLOCK_Q - row) * BLOCK_Q
    if first_pair >= query_length * GROUP:
        return

    pair = first_pair + tl.arange(0, BLOCK_Q)
    d = tl.arange(0, PADDED_DIM)
    head = ((start + pair // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP
    query_offsets = head[:, None] * DIM + d[None, :]
    live = (pair[:, None] < query_length * GROUP) & (d[None, :] < DIM)
    q = tl.load(queries + query_offsets, mask=live, other=0.0)
    cached = tl.load(context_lengths + row) - query_length
    query_position = cached + pair // GROUP
    end = cached + tl.minimum((first_pair + BLOCK_Q - 1) // GROUP + 1, query_length)

    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, PADDED_DIM), tl.float32)
    for first in range(0, end, BLOCK_KV):
        position = first + tl.arange(0, BLOCK_KV)
        page = tl.load(page_table + row * table_stride + position // PAGE_SIZE, mask=position < end, other=0)
        token = page.to(tl.int64) * PAGE_STRIDE + (position % PAGE_SIZE * KV_HEADS + kv_head) * DIM
        offsets = token[:, None] + d[None, :]
        written = (position[:, None] < end) & (d[None, :] < DIM)
        k = tl.load(keys + offsets, mask=written, other=0.0).to(q.dtype)
        v = tl.load(values + offsets, mask=written, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        scores = tl.where(position[None, :] <= query_position[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(out + query_offsets, total / mass[:, None], mask=live)
