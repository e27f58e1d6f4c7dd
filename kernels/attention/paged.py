"""Causal attention over a paged KV cache, for rows of any query length and any GQA group."""

import math
from dataclasses import dataclass

import torch

from servetune.kernels.attention.paged_kernel import attention_kernel
from servetune.kernels.attention.prefill_kernel import PAIRS, prefill_kernel
from servetune.kernels.formats.mxfp8 import round_trip
from servetune.kernels.launch.chaining import arrival_counters, chaining, describe_gpu
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.launch.sizes import next_power_of_2
from servetune.kernels.launch.spare_rows import empty_input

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
        gpu = describe_gpu(queries.device)
        tile = attention_tile(queries, keys, rows, gpu)
        holds_prompts = queries.shape[:2].numel() > PAIRS.value * keys.shape[2] * len(rows.context_lengths)
        if holds_prompts and tile.splits == 1 and suits_hopper_kernel(keys, queries.dtype, gpu):
            out, fused = prefill_attention_hopper(queries, keys, values, rows), False
        else:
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
    roomy = next_power_of_2(dim) * queries.element_size() <= 256 and gpu.shared_bytes > 128 << 10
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
    padded_dim = max(32, next_power_of_2(dim))
    blocks = tokens * group // tile.block_q + row_count
    out = empty_input(queries, queries.shape)
    partials = arrivals = None
    if tile.block_q < 128:  # with one split too, so that the size of a batch never selects a new kernel
        shared = blocks * kv_heads if tile.splits > 1 else 1
        partials = out.new_empty(shared, tile.splits, tile.block_q * (padded_dim + 1), dtype=torch.float32)
        arrivals = arrival_counters(shared, out.device)
    attention_kernel[(blocks, kv_heads, tile.splits)](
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


def suits_hopper_kernel(keys: torch.Tensor, dtype: torch.dtype, gpu: Gpu) -> bool:
    return gpu.capability == 90 and keys.dtype == dtype == torch.bfloat16 and keys.shape[3] in (64, 128)


def prefill_attention_hopper(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows
) -> torch.Tensor:
    tokens, heads, dim = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    group, row_count = heads // kv_heads, len(rows.context_lengths)
    out = empty_input(queries, queries.shape)
    prefill_kernel[(tokens * group // PAIRS.value + row_count, kv_heads)](
        *(queries.contiguous(), keys, values, out),
        *(rows.query_starts, rows.context_lengths, rows.page_table, row_count, rows.page_table.stride(0)),
        *(keys.stride(0), page_size, kv_heads, group, dim, math.log2(math.e) / math.sqrt(dim)),
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )
    return out
