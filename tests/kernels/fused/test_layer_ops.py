"""Attention and the fused small ops, against their references."""

from functools import partial
from itertools import accumulate

import pytest
import torch

from servetune.kernels.attention import paged as attention
from servetune.kernels.attention.paged import AttentionTile
from servetune.kernels.formats import mxfp8
from servetune.kernels.fused import activation, norm, rope
from servetune.kernels.launch.chaining import describe_gpu

ATTENTION_TILES = {
    "decode": AttentionTile(block_q=16, block_kv=32, splits=1, warps=4, stages=2),
    "split": AttentionTile(block_q=16, block_kv=32, splits=6, warps=4, stages=2),
    "wide split": AttentionTile(block_q=64, block_kv=32, splits=3, warps=4, stages=2),
    "prefill": AttentionTile(block_q=128, block_kv=32, splits=1, warps=8, stages=2),
}


def assert_close(actual, expected):
    tolerance = 2e-2 if actual.dtype == torch.bfloat16 else 2e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    "way",
    ["reference", "as the engine chooses", *ATTENTION_TILES, pytest.param("hopper", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("kv_heads", "group", "dim", "page_size", "rows"),
    [
        (3, 3, 64, 16, [(0, 1), (15, 1), (16, 1), (130, 1)]),
        (1, 4, 128, 16, [(70, 1), (0, 67), (9, 4), (33, 18)]),
        (2, 1, 16, 1, [(3, 70)]),
        (1, 7, 80, 5, [(11, 10), (0, 1)]),
        (1, 20, 32, 4, [(6, 1), (2, 1), (0, 1)]),
        (1, 16, 256, 128, [(140, 1)]),
        (2, 2, 32, 16, [(700, 1), (0, 0), (126, 4), (255, 1), (0, 0)]),  # some queries see nothing of a split
        (1, 1, 32, 2, [(3, 2), *[(0, 0)] * 128, (1, 1), (2, 3)]),  # more rows than one look at their starts
        pytest.param(2, 4, 128, 16, [(0, 700), (333, 1), (0, 0), (1000, 161)], marks=pytest.mark.gpu),
        pytest.param(1, 7, 128, 5, [(127, 130), (0, 1), (1, 300)], marks=pytest.mark.gpu),
        pytest.param(3, 1, 128, 128, [(256, 513)], marks=pytest.mark.gpu),
        pytest.param(3, 3, 64, 16, [(5, 1), *[(0, 0)] * 128, (900, 300)], marks=pytest.mark.gpu),
    ],
)
@pytest.mark.thorough("rows1-", "rows2-", "rows5-", "rows7-")
def test_paged_attention_equals_dense_attention(way, kv_heads, group, dim, page_size, rows, device, dtype):
    width = max(-(-(cached + new) // page_size) for cached, new in rows)
    table = torch.randperm(len(rows) * width, device=device).view(len(rows), width).int()
    # Groups may be views with a page stride of their own. NaN shows any read of what was never written.
    pool = torch.full((table.numel(), 2, page_size, kv_heads, dim), torch.nan, dtype=dtype, device=device)
    keys, values = pool.unbind(1)
    if way == "hopper" and not attention.suits_hopper_kernel(keys, dtype, describe_gpu(device)):
        pytest.skip("not offered")
    queries, expected = [], []
    for pages, (cached, new) in zip(table, rows, strict=True):
        position = torch.arange(cached + new, device=device)
        k, v = torch.randn(2, cached + new, kv_heads, dim, device=device).to(dtype)
        keys[pages[position // page_size], position % page_size] = k
        values[pages[position // page_size], position % page_size] = v
        queries.append(torch.randn(new, kv_heads * group, dim, device=device).to(dtype))
        k, v = (tensor.double().repeat_interleave(group, 1) for tensor in (k, v))
        scores = torch.einsum("qhd,khd->hqk", queries[-1].double(), k) / dim**0.5
        scores.masked_fill_(position[None, :] > position[cached:, None], -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    starts = int32(list(accumulate((new for _, new in rows), initial=0)), device)
    layout = attention.PagedRows(starts, int32([sum(row) for row in rows], device), table)
    attend = {
        "reference": attention.paged_attention_reference,
        "as the engine chooses": attention.paged_attention,
        "hopper": attention.prefill_attention_hopper,
    }.get(way) or partial(attention.paged_attention_triton, tile=ATTENTION_TILES[way])
    first = attend(torch.cat(queries), keys, values, layout)
    assert_close(first, torch.cat(expected).to(dtype))
    if device.type == "cuda":
        assert all(torch.equal(attend(torch.cat(queries), keys, values, layout), first) for _ in range(20))


def test_rounding_inside_an_op_equals_rounding_its_result(device, dtype):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    rows = attention.PagedRows(int32([0, 2], device), int32([300], device), int32([range(19)], device))
    queries, (keys, values), x = random(2, 4, 96), random(2, 19, 16, 2, 96), random(3, 2 * 1056)
    gain = random(2 * 1056)
    ops = [
        lambda rounded: norm.add_rms_norm_triton(x, x, gain, 0.1, rounded)[1],
        lambda rounded: norm.add_rms_norm_reference(x, x, gain, 0.1, rounded)[1],
        partial(activation.silu_and_mul_triton, x),
        partial(activation.silu_and_mul_reference, x),
        partial(attention.paged_attention, queries, keys, values, rows),
        partial(
            attention.paged_attention,
            queries[..., :16],
            keys[..., :16].clone(),
            values[..., :16].clone(),
            rows,
        ),
        partial(attention.paged_attention_triton, queries, keys, values, rows, ATTENTION_TILES["split"]),
    ]
    for op in ops:
        plain, rounded = op(False).flatten(1), op(True).flatten(1)
        assert torch.equal(rounded, mxfp8.widen_reference(mxfp8.quantize_reference(plain), dtype))
        assert not torch.equal(rounded, plain)


@pytest.mark.parametrize("hidden", [24, 576, 4096])
@pytest.mark.parametrize("first_layer", [False, True])
def test_add_rms_norm(hidden, first_layer, device, dtype):
    residual, update = torch.randn(2, 5, hidden, device=device).to(dtype)
    arguments = (residual, None if first_layer else update, torch.randn(hidden, device=device).to(dtype), 0.1)
    ours, reference = norm.add_rms_norm_triton(*arguments), norm.add_rms_norm_reference(*arguments)
    assert torch.equal(ours[0], reference[0])
    assert_close(ours[1], reference[1])


@pytest.mark.parametrize("width", [7, 1536])
@pytest.mark.parametrize("clamp", [None, activation.Clamp(1.702, 7.0)])
def test_silu_and_mul(width, clamp, device, dtype):
    gate_up = (5 * torch.randn(3, 2 * width, device=device)).to(dtype)
    assert_close(
        activation.silu_and_mul_triton(gate_up, clamp=clamp),
        activation.silu_and_mul_reference(gate_up, clamp=clamp),
    )


@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(3, 3, 64), (2, 1, 80), (1, 7, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(kv_heads, group, dim, normed, device, dtype):
    qkv = torch.randn(4, (group + 2) * kv_heads * dim, device=device).to(dtype)
    angles = 7 * torch.rand(4, dim // 2, device=device)
    where = int32([2, 2, 0, 1], device), int32([3, 4, 0, 3], device)
    places = rope.TokenPlaces(angles.cos(), angles.sin(), *where)
    norms = rope.HeadNorms(*torch.randn(2, dim, device=device).to(dtype), 0.1) if normed else None
    our_pool, reference_pool = torch.zeros(2, 3, 2, 5, kv_heads, dim, dtype=dtype, device=device)
    ours = rope.rope_and_store_triton(qkv, *our_pool.unbind(1), places, norms)
    assert_close(ours, rope.rope_and_store_reference(qkv, *reference_pool.unbind(1), places, norms))
    assert_close(our_pool, reference_pool)


@pytest.mark.parametrize(("dim", "turned", "parts"), [(128, 32, 2), (128, 32, 1), (40, 3, 2), (16, 8, 1)])
def test_partial_rope_and_an_indexers_keys(dim, turned, parts, device, dtype):
    qkv, angles = (
        torch.randn(2, (3 + parts) * dim, device=device).to(dtype),
        7 * torch.rand(2, turned, device=device),
    )
    places = rope.TokenPlaces(angles.cos(), angles.sin(), int32([1, 0], device), int32([2, 1], device))
    norms = rope.HeadNorms(*torch.randn(2, dim, device=device), 0.1)
    pools, queries = torch.zeros(2, 2, 2, 3, 1, dim, dtype=dtype, device=device), []
    for apply, (keys, values) in zip(
        (rope.rope_and_store_triton, rope.rope_and_store_reference), pools, strict=True
    ):
        queries.append(apply(qkv, keys, values if parts == 2 else None, places, norms))
    assert_close(*queries)
    assert_close(*pools)


def test_an_fp8_cache_rounds_saturates_and_is_read_back(device, dtype):
    qkv = torch.randn(20, 8 * 32, device=device) * torch.logspace(-3, 3, 20, device=device)[:, None]
    position = torch.arange(20, dtype=torch.int32, device=device)
    unrotated = torch.ones(20, 16, device=device), torch.zeros(20, 16, device=device)
    places = rope.TokenPlaces(*unrotated, position // 8, position % 8)
    ours, reference = torch.zeros(2, 2, 3, 8, 2, 32, device=device).to(torch.float8_e4m3fn)
    rope.rope_and_store_triton(qkv.to(dtype), *ours, places, None)
    rope.rope_and_store_reference(qkv.to(dtype), *reference, places, None)
    assert torch.equal(ours.float(), reference.float())
    assert ours.float().max() == 448
    queries = torch.randn(3, 4, 32, device=device).to(dtype)
    rows = attention.PagedRows(int32([0, 3], device), int32([11], device), int32([[0, 1]], device))
    expected = attention.paged_attention_reference(queries, *reference.to(dtype), rows)
    for tile in ATTENTION_TILES.values():
        assert_close(attention.paged_attention_triton(queries, *ours, rows, tile), expected)
