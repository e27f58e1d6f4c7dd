"""From the fused QKV projection to attention: per-head norms, RoPE and the KV-cache write, in one pass."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.mxfp8 import encode_elements
from servetune.kernels.norm import rms_norm_reference


@dataclass(frozen=True)
class TokenPlaces:
    """For each token of a step, its rotation and its place in the cache."""

    cos: torch.Tensor  # float32 [tokens, dim / 2]; channel i pairs with channel i + dim / 2
    sin: torch.Tensor
    pages: torch.Tensor  # int32 [tokens]
    offsets: torch.Tensor  # int32 [tokens], within the page


@dataclass(frozen=True)
class HeadNorms:
    query: torch.Tensor  # [dim]
    key: torch.Tensor
    eps: float


def rope_and_store(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, places: TokenPlaces, norms: HeadNorms | None
) -> torch.Tensor:
    """Writes keys and values, [pages, page size, KV heads, dim], and returns [tokens, heads, dim] queries."""
    apply = rope_and_store_triton if qkv.is_cuda else rope_and_store_reference
    return apply(qkv, keys, values, places, norms)


def rope_and_store_reference(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, places: TokenPlaces, norms: HeadNorms | None
) -> torch.Tensor:
    kv_heads, dim = keys.shape[2:]
    heads = qkv.view(len(qkv), -1, dim).float()
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms:
        q, k = rms_norm_reference(q, norms.query, norms.eps), rms_norm_reference(k, norms.key, norms.eps)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, dim=-1)
        cos, sin = places.cos[:, None], places.sin[:, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    for cache, new in ((keys, rotate(k)), (values, v)):
        limit = torch.finfo(cache.dtype).max  # an FP8 cache saturates
        cache[places.pages, places.offsets] = new.clamp(-limit, limit).to(cache.dtype)
    return rotate(q).to(qkv.dtype)


def rope_and_store_triton(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, places: TokenPlaces, norms: HeadNorms | None
) -> torch.Tensor:
    kv_heads, dim = keys.shape[2:]
    group = qkv.shape[1] // dim // kv_heads - 2
    queries = qkv.new_empty(len(qkv), group * kv_heads, dim)
    _rope_and_store_kernel[(len(qkv), kv_heads)](
        *(qkv.contiguous(), queries, keys, values, places.cos, places.sin, places.pages, places.offsets),
        *((norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)),
        PAGE_STRIDE=keys.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        PADDED_GROUP=triton.next_power_of_2(group),
        HALF=dim // 2,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
        num_warps=1 if group <= 4 else 4,
    )
    return queries


@triton.jit
def _rope_and_store_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    pages: tl.tensor,
    page_offsets: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: float,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    """A program takes one token's KV head, and the query heads of its group."""
    DIM: tl.constexpr = 2 * HALF
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = tl.arange(0, PADDED_HALF)[None, :]
    live = channel < HALF
    cos = tl.load(cos_table + token * HALF + channel, mask=live)
    sin = tl.load(sin_table + token * HALF + channel, mask=live)
    source = qkv + token * (KV_HEADS * (GROUP + 2) * DIM) + channel
    page_start = tl.load(pages + token).to(tl.int64) * PAGE_STRIDE
    place = page_start + (tl.load(page_offsets + token) * KV_HEADS + kv_head) * DIM + channel

    member = tl.arange(0, PADDED_GROUP)[:, None]
    head = (kv_head * GROUP + member) * DIM
    target = queries + token * (KV_HEADS * GROUP * DIM) + head + channel
    _rotate(source + head, target, live & (member < GROUP), channel, cos, sin, query_gain, eps, HALF)
    key = source + (KV_HEADS * GROUP + kv_head) * DIM
    _rotate(key, keys + place, live, channel, cos, sin, key_gain, eps, HALF)
    for half in tl.static_range(2):
        value = tl.load(key + KV_HEADS * DIM + half * HALF, mask=live)
        _store(values + place + half * HALF, value.to(tl.float32), live)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    eps: float,
    HALF: tl.constexpr,
) -> None:
    low = tl.load(source, mask=live, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=live, other=0.0).to(tl.float32)
    if gain is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= inverse_rms * tl.load(gain + channel, mask=channel < HALF).to(tl.float32)
        high *= inverse_rms * tl.load(gain + HALF + channel, mask=channel < HALF).to(tl.float32)
    _store(target, low * cos - high * sin, live)
    _store(target + HALF, high * cos + low * sin, live)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        tl.store(target, encode_elements(x).to(tl.uint8).to(tl.float8e4nv, bitcast=True), mask=live)
    else:
        tl.store(target, x, mask=live)
