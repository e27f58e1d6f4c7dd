"""Times one of MiniMax-M3's attention layers at decode, sparse and dense, under graph replay.

    python tests/benchmarks/sparse_attention.py [BATCH [CONTEXT]]

Sparse includes all of the indexer: its projection, its norms and RoPE, the block scores and the choice.
"""

import sys
from functools import partial

import torch

from servetune.kernels.attention.paged import PagedRows, paged_attention
from servetune.kernels.attention.sparse import Index, Sparsity, Tokens, sparse_attention
from servetune.kernels.fused.rope import HeadNorms, TokenPlaces, rope_and_store
from servetune.kernels.launch.timing import capture, device_ms

HIDDEN, HEADS, KV_HEADS, DIM, PAGE = 6144, 64, 4, 128, 16
LAYERS = 4  # each with memory of its own, so that none finds its keys in L2


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


def microseconds(batch, context, kv_dtype):
    count = partial(torch.arange, dtype=torch.int32, device="cuda")
    pages = batch * context // PAGE
    table = torch.randperm(pages, device="cuda").int().view(batch, -1)
    lengths = torch.full_like(count(batch), context)
    rows, tokens = PagedRows(count(batch + 1), lengths, table), Tokens(count(batch), lengths - 1)
    angles = random(batch, DIM // 4).float()
    places = TokenPlaces(angles.cos(), angles.sin(), table[:, -1].contiguous(), (lengths - 1) % PAGE)
    x, queries, norms = random(batch, HIDDEN), random(batch, HEADS, DIM), HeadNorms(*random(2, DIM), 1e-6)
    layers = [
        (
            *random(2, pages, PAGE, KV_HEADS, DIM, dtype=kv_dtype),
            random(pages, PAGE, 1, DIM, dtype=kv_dtype),
            random((KV_HEADS + 1) * DIM, HIDDEN),
        )
        for _ in range(LAYERS)
    ]

    def dense():
        for keys, values, _, _ in layers:
            paged_attention(queries, keys, values, rows)

    def sparse():
        for keys, values, index_keys, projection in layers:
            index_queries = rope_and_store(x @ projection.T, index_keys, None, places, norms)
            index = Index(index_queries, index_keys, Sparsity(128, 16, 1))
            sparse_attention(queries, keys, values, rows, tokens, index)

    return [1e3 * device_ms(capture(work).replay, 21) / LAYERS for work in (dense, sparse)]


if __name__ == "__main__":
    batch, context = [*map(int, sys.argv[1:]), *(16, 32768)[len(sys.argv) - 1 :]]
    print(f"{torch.cuda.get_device_name()}: batch {batch}, {context} tokens of context")
    for kv_dtype in (torch.bfloat16, torch.float8_e4m3fn):
        dense_us, sparse_us = microseconds(batch, context, kv_dtype)
        print(f"{kv_dtype}: dense {dense_us:.1f} us, sparse {sparse_us:.1f} us, {dense_us / sparse_us:.2f}x")
