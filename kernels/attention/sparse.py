"""MiniMax sparse attention, over the blocks of keys that an indexer picks for each token and KV head.

A block's score is the highest product of the index query with one of its index keys.
"""

import math
from dataclasses import dataclass

import torch
import triton

from servetune.kernels.attention.paged import PagedRows, paged_attention
from servetune.kernels.attention.sparse_kernels import (
    block_scores_kernel,
    sparse_attention_kernel,
    top_blocks_kernel,
)
from servetune.kernels.formats.mxfp8 import round_trip
from servetune.kernels.launch.chaining import arrival_counters, chaining, describe_gpu
from servetune.kernels.launch.gpu import Gpu


@dataclass(frozen=True)
class Sparsity:
    block: int  # keys
    top_k: int
    local: int  # blocks up to the query's own, which always count among the top


@dataclass(frozen=True)
class Index:
    queries: torch.Tensor  # [tokens, KV heads, dim]
    keys: torch.Tensor  # [pages, page size, 1, dim], paged as the attention's keys are
    sparsity: Sparsity


@dataclass(frozen=True)
class Tokens:
    row: torch.Tensor  # [tokens]
    positions: torch.Tensor


def sparse_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rows: PagedRows,
    tokens: Tokens,
    index: Index,
    to_mxfp8: bool = False,
) -> torch.Tensor:
    """As `paged_attention`, which serves if no row can hold more blocks than are kept."""
    if _most_blocks(rows, index) <= index.sparsity.top_k:
        return paged_attention(queries, keys, values, rows, to_mxfp8)
    if queries.is_cuda:
        gpu = describe_gpu(queries.device)
        chosen = choose_blocks_triton(rows, tokens, index, gpu)
        out = attend_blocks_triton(queries, keys, values, rows, tokens, chosen, index.sparsity.block, gpu)
    else:
        out = sparse_attention_reference(queries, keys, values, rows, index)
    return round_trip(out.flatten(1)).view_as(out) if to_mxfp8 else out


def _most_blocks(rows: PagedRows, index: Index) -> int:
    return triton.cdiv(rows.page_table.shape[1] * index.keys.shape[1], index.sparsity.block)


def sparse_attention_reference(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rows: PagedRows, index: Index
) -> torch.Tensor:
    out, starts = queries.new_empty(queries.shape), rows.query_starts.tolist()
    for row, length in enumerate(rows.context_lengths.tolist()):
        start, end = starts[row], starts[row + 1]
        if start == end:
            continue
        pages = rows.page_table[row, : math.ceil(length / keys.shape[1])]
        k, v, index_keys = (
            cache.index_select(0, pages).flatten(0, 1)[:length].to(queries.dtype).transpose(0, 1)
            for cache in (keys, values, index.keys)
        )
        visible = _visible(index.queries[start:end].transpose(0, 1), index_keys, index.sparsity)
        q = queries[start:end].transpose(0, 1).unflatten(0, (len(k), -1))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k[:, None], v[:, None], visible[:, None], enable_gqa=True
        )
        out[start:end] = attended.flatten(0, 1).transpose(0, 1)
    return out


def _visible(queries: torch.Tensor, keys: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    """[heads, queries, keys] of one row. A tie goes to the earlier block."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    own = positions[-queries.shape[1] :, None]
    scores = (queries.float() @ keys.float().mT).masked_fill(positions > own, -math.inf)
    padded = torch.nn.functional.pad(scores, (0, -len(positions) % sparsity.block), value=-math.inf)
    by_block = padded.unflatten(2, (-1, sparsity.block)).amax(3)
    behind = own // sparsity.block - positions[: by_block.shape[2]]
    merits = by_block.masked_fill((behind >= 0) & (behind < sparsity.local), math.inf)
    ranks = merits.argsort(descending=True, stable=True).argsort()
    return (ranks < sparsity.top_k)[..., positions // sparsity.block] & (positions <= own)


def choose_blocks_triton(rows: PagedRows, tokens: Tokens, index: Index, gpu: Gpu) -> torch.Tensor:
    """int32 [tokens, KV heads, top_k]. A token that sees fewer blocks has only that many set."""
    (count, heads, dim), sparsity = index.queries.shape, index.sparsity
    row_count, blocks = len(rows.context_lengths), _most_blocks(rows, index)
    scores = index.queries.new_empty(count, heads, blocks, dtype=torch.float32)
    block_q = 16 if count * heads <= 16 * row_count else 64
    busy = max(row_count, count * heads // block_q)
    block_scores_kernel[(count * heads // block_q + row_count, _splits(busy, blocks, gpu))](
        *(index.queries.contiguous(), index.keys, scores),
        *(
            rows.query_starts,
            rows.context_lengths,
            rows.page_table,
            row_count,
            rows.page_table.stride(0),
            blocks,
        ),
        HEADS=heads,
        BLOCK_Q=block_q,
        **_paging(index.keys, dim, sparsity.block, gpu),
    )
    chosen = scores.new_empty(count, heads, sparsity.top_k, dtype=torch.int32)
    width = max(triton.next_power_of_2(blocks), 32)
    top_blocks_kernel[(count, heads)](
        *(scores, chosen, tokens.positions, blocks, sparsity.block, sparsity.top_k, sparsity.local, width),
        num_warps=min(max(width // 512, 1), 8),
        **chaining(scores.device),
    )
    return chosen


def attend_blocks_triton(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rows: PagedRows,
    tokens: Tokens,
    chosen: torch.Tensor,
    block: int,
    gpu: Gpu,
) -> torch.Tensor:
    (count, heads, dim), (_, kv_heads, top_k) = queries.shape, chosen.shape
    group, paging = heads // kv_heads, _paging(keys, dim, block, gpu)
    block_q, splits = max(16, triton.next_power_of_2(group)), _splits(2 * count * kv_heads, top_k, gpu)
    out, shared = queries.new_empty(queries.shape), count * kv_heads if splits > 1 else 1
    partials = out.new_empty(shared, splits, block_q * (paging["PADDED_DIM"] + 1), dtype=torch.float32)
    sparse_attention_kernel[(count, kv_heads, splits)](
        *(queries.contiguous(), keys, values, out, partials, arrival_counters(shared, out.device)),
        *(chosen, tokens.row, tokens.positions, rows.page_table, rows.page_table.stride(0)),
        KV_HEADS=kv_heads,
        GROUP=group,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        BLOCK_Q=block_q,
        TOP_K=top_k,
        PADDED_TOP_K=triton.next_power_of_2(top_k),
        **paging,
    )
    return out


def _splits(programs: int, blocks: int, gpu: Gpu) -> int:
    """From shapes alone, since a graph replays one launch at every context length."""
    return max(1, min(4 * gpu.multiprocessors // programs, blocks))


def _paging(cache: torch.Tensor, dim: int, block: int, gpu: Gpu) -> dict[str, int]:
    padded_dim = max(32, triton.next_power_of_2(dim))
    roomy = gpu.shared_bytes > 128 << 10 and padded_dim * cache.element_size() <= 256
    return {
        "PAGE_STRIDE": cache.stride(0),
        "PAGE_SIZE": cache.shape[1],
        "DIM": dim,
        "PADDED_DIM": padded_dim,
        "BLOCK": block,
        "BLOCK_KV": min(max(16, triton.next_power_of_2(block)), 64 if roomy else 32),
        "num_warps": 4,
        "num_stages": 5 if roomy else 2,
        **chaining(cache.device),
    }
