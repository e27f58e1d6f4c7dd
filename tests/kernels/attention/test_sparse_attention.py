"""Sparse attention, against the definition written out one query at a time."""

from itertools import accumulate

import pytest
import torch

from servetune.kernels.attention import sparse
from servetune.kernels.attention.paged import PagedRows
from servetune.kernels.launch.chaining import describe_gpu
from some_gpus import H100


def blocks_by_definition(query, keys, sparsity):
    scores = [float((block @ query).max()) for block in keys.split(sparsity.block)]
    local = len(scores) - sparsity.local
    return sorted(sorted(range(len(scores)), key=lambda b: (b < local, -scores[b]))[: sparsity.top_k])


@pytest.mark.parametrize(
    ("kv_heads", "group", "dim", "page_size", "sparsity", "rows", "fp8"),
    [
        (2, 16, 128, 16, (128, 2, 1), [(600, 1), (127, 2)], False),
        (1, 3, 32, 5, (6, 3, 2), [(40, 1), (0, 0), (0, 20), (7, 1)], False),
        (4, 1, 16, 4, (4, 2, 0), [(30, 5)], True),
    ],
)
def test_only_the_chosen_blocks_are_read(kv_heads, group, dim, page_size, sparsity, rows, fp8, device, dtype):
    def random(*shape):
        return torch.randn(shape, device=device).to(stored).to(dtype)

    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    sparsity, stored = sparse.Sparsity(*sparsity), torch.float8_e4m3fn if fp8 else dtype
    width = max(-(-sum(row) // page_size) for row in rows)
    table = torch.randperm(len(rows) * width, device=device).view(len(rows), width).int()
    # NaN shows any read of what was never written, and of a block that no query chose.
    pool = torch.full((table.numel(), 2, page_size, kv_heads, dim), torch.nan, dtype=dtype, device=device)
    index_keys, unread = (
        torch.full_like(pool[:, 0, :, :1], torch.nan),
        torch.ones_like(pool, dtype=torch.bool),
    )
    count = sum(new for _, new in rows)
    queries, index_queries = random(count, kv_heads * group, dim), random(count, kv_heads, dim)
    places, blocks, expected = [], [], []
    for row, (cached, new) in enumerate(rows):
        position = torch.arange(cached + new, device=device)
        pages, offsets = table[row, position // page_size], position % page_size
        pool[pages, :, offsets] = kv = random(cached + new, 2, kv_heads, dim)
        index_keys[pages, offsets, 0] = own_keys = random(cached + new, dim)
        for at in range(cached, cached + new):
            for head in range(kv_heads):
                query = index_queries[len(places), head].double()
                blocks.append(blocks_by_definition(query, own_keys[: at + 1].double(), sparsity))
                seen = [p for p in range(at + 1) if p // sparsity.block in blocks[-1]]
                unread[pages[seen], :, offsets[seen], head] = False
                k, v = kv[seen, :, head].double().unbind(1)
                q = queries[len(places)].view(kv_heads, group, dim)[head].double()
                expected.append((q @ k.T / dim**0.5).softmax(-1) @ v)
            places.append((row, at))
    expected, tolerance = (
        torch.stack(expected).view_as(queries).to(dtype),
        2e-2 if dtype == torch.bfloat16 else 2e-5,
    )
    layout = PagedRows(int32(accumulate((new for _, new in rows), initial=0)), int32(map(sum, rows)), table)
    tokens = sparse.Tokens(*map(int32, zip(*places, strict=True)))
    index = sparse.Index(index_queries, index_keys.to(stored), sparsity)
    reference = sparse.sparse_attention_reference(queries, *pool.to(stored).unbind(1), layout, index)
    torch.testing.assert_close(reference, expected, rtol=tolerance, atol=tolerance)

    gpu = describe_gpu(device) if device.type == "cuda" else H100
    assert unread[~pool.isnan()].any()
    keys, values = pool.masked_fill(unread, torch.nan).to(stored).unbind(1)
    for multiprocessors in (1, 16):  # whole, and split
        gpu = type(gpu)(gpu.name, gpu.capability, multiprocessors, gpu.shared_bytes)
        chosen = sparse.choose_blocks_triton(layout, tokens, index, gpu)
        assert [
            sorted(c[: len(b)]) for c, b in zip(chosen.flatten(0, 1).tolist(), blocks, strict=True)
        ] == blocks
        ours = sparse.attend_blocks_triton(queries, keys, values, layout, tokens, chosen, sparsity.block, gpu)
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)
