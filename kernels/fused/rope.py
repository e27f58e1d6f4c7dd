"""From the fused QKV projection to attention: per-head norms, RoPE and the KV-cache write, in one pass."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.formats.mxfp8 import encode_elements
from servetune.kernels.fused.norm import rms_norm_reference
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining
from servetune.kernels.launch.sizes import next_power_of_2


@dataclass(frozen=True)
class TokenPlaces:
    """For each token of a step, its rotation and its place in the cache."""

    cos: torch.Tensor  # float32 [tokens, r]; channel i pairs with i + r, and those from 2r on are not turned
    sin: torch.Tensor
    pages: torch.Tensor  # int32 [tokens]
    offsets: torch.Tensor  # int32 [tokens], within the page


@dataclass(frozen=True)
class HeadNorms:
    query: torch.Tensor  # [dim]
    key: torch.Tensor
    eps: float


@dataclass(frozen=True)
class KVScales:
    """Keys and values are cached divided by these. The queries come out multiplied by the keys' scales."""

    keys: torch.Tensor  # float32 [KV heads]
    values: torch.Tensor

    def restored(self, attended: torch.Tensor) -> torch.Tensor:
        """Of attention's result, [tokens, heads, dim], in place."""
        attended.unflatten(1, (len(self.values), -1)).mul_(self.values[:, None, None])
        return attended


def rope_and_store(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    places: TokenPlaces,
    norms: HeadNorms | None,
    scales: KVScales | None = None,
) -> torch.Tensor:
    """Writes keys and values, [pages, page size, KV heads, dim], and returns [tokens, heads, dim] queries.

    An indexer has no values, in its projection or in its cache.
    """
    apply = rope_and_store_triton if qkv.is_cuda else rope_and_store_reference
    return apply(qkv, keys, values, places, norms, scales)


def rope_and_store_reference(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    places: TokenPlaces,
    norms: HeadNorms | None,
    scales: KVScales | None = None,
) -> torch.Tensor:
    kv_heads, dim = keys.shape[2:]
    heads = qkv.view(len(qkv), -1, dim).float()
    value_heads = 0 if values is None else kv_heads
    q, k, v = heads.split([heads.shape[1] - kv_heads - value_heads, kv_heads, value_heads], dim=1)
    if norms:
        q, k = rms_norm_reference(q, norms.query, norms.eps), rms_norm_reference(k, norms.key, norms.eps)
    if scales:
        q = q * scales.keys.repeat_interleave(q.shape[1] // kv_heads)[:, None]
        k, v = k / scales.keys[:, None], v / scales.values[:, None]

    def rotate(x: torch.Tensor) -> torch.Tensor:
        cos, sin, turned = places.cos[:, None], places.sin[:, None], places.cos.shape[1]
        low, high, rest = x.split([turned, turned, dim - 2 * turned], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    for cache, new in [(keys, rotate(k)), *([] if values is None else [(values, v)])]:
        limit = torch.finfo(cache.dtype).max  # an FP8 cache saturates
        cache[places.pages, places.offsets] = new.clamp(-limit, limit).to(cache.dtype)
    return rotate(q).to(qkv.dtype)


def rope_and_store_triton(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    places: TokenPlaces,
    norms: HeadNorms | None,
    scales: KVScales | None = None,
) -> torch.Tensor:
    kv_heads, dim = keys.shape[2:]
    group = qkv.shape[1] // dim // kv_heads - (1 if values is None else 2)
    queries = qkv.new_empty(len(qkv), group * kv_heads, dim)
    _rope_and_store_kernel[(len(qkv), kv_heads)](
        *(qkv.contiguous(), queries, keys, values, places.cos, places.sin, places.pages, places.offsets),
        *((norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)),
        *((scales.keys, scales.values) if scales else (None, None)),
        PAGE_STRIDE=keys.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        PADDED_GROUP=next_power_of_2(group),
        TURNED=places.cos.shape[1],
        HALF=dim // 2,
        PADDED_HALF=next_power_of_2(dim // 2),
        num_warps=1 if group <= 4 else 4,
        **chaining(qkv.device),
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
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    TURNED: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one token's KV head, and the query heads of its group."""
    DIM: tl.constexpr = 2 * HALF
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pair = tl.arange(0, PADDED_HALF)[None, :]
    live, channel, apart = pair < HALF, pair, HALF
    if TURNED < HALF:  # the other channels pair up among themselves, and turn by no angle
        channel = tl.where(pair < TURNED, pair, pair + TURNED)
        apart = tl.where(pair < TURNED, TURNED, HALF - TURNED)
    member = tl.arange(0, PADDED_GROUP)[:, None]
    in_group, query_heads = live & (member < GROUP), (kv_head * GROUP + member) * DIM + channel
    source = qkv + token * (KV_HEADS * (GROUP + (1 if values is None else 2)) * DIM)
    key_head = source + (KV_HEADS * GROUP + kv_head) * DIM + channel

    # Every load comes before the first store, so that all of them are in flight together.
    await_earlier_kernels(CHAINED)
    page_start = tl.load(pages + token).to(tl.int64) * PAGE_STRIDE
    place = page_start + (tl.load(page_offsets + token) * KV_HEADS + kv_head) * DIM + channel
    cos = tl.load(cos_table + token * TURNED + pair, mask=pair < TURNED, other=1.0)
    sin = tl.load(sin_table + token * TURNED + pair, mask=pair < TURNED, other=0.0)
    query = _load_halves(source + query_heads, in_group, apart)
    key = _load_halves(key_head, live, apart)
    if values is not None:
        value = _load_halves(key_head + KV_HEADS * DIM, live, apart)
    if query_gain is not None:
        query_gains = _load_halves(query_gain + channel, live, apart)
        key_gains = _load_halves(key_gain + channel, live, apart)
        query, key = _normed(query, query_gains, eps, DIM), _normed(key, key_gains, eps, DIM)
    if key_scales is not None:
        of_keys, of_values = tl.load(key_scales + kv_head), tl.load(value_scales + kv_head)
        query, key, value = _times(query, of_keys), _times(key, 1 / of_keys), _times(value, 1 / of_values)
    target = queries + token * (KV_HEADS * GROUP * DIM) + query_heads
    _store_halves(target, _rotated(query, cos, sin), in_group, apart)
    _store_halves(keys + place, _rotated(key, cos, sin), live, apart)
    if values is not None:
        _store_halves(values + place, value, live, apart)


@triton.jit
def _load_halves(source: tl.tensor, live: tl.tensor, apart: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.load(source, mask=live, other=0.0), tl.load(source + apart, mask=live, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _normed(
    halves: tl.tensor, gains: tl.tensor, eps: float, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    low, high = halves
    inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
    return low * (inverse_rms * gains[0]), high * (inverse_rms * gains[1])


@triton.jit
def _times(halves: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return halves[0] * factor, halves[1] * factor


@triton.jit
def _rotated(halves: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = halves
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store_halves(target: tl.tensor, halves: tl.tensor, live: tl.tensor, apart: tl.tensor) -> None:
    _store(target, halves[0], live)
    _store(target + apart, halves[1], live)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        tl.store(target, encode_elements(x).to(tl.uint8).to(tl.float8e4nv, bitcast=True), mask=live)
    else:
        tl.store(target, x, mask=live)
