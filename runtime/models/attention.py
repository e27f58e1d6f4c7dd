"""The attention sublayer: dense, or over the blocks that an indexer picks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from servetune.kernels.attention.paged import PagedRows, paged_attention
from servetune.kernels.attention.sparse import Index, Sparsity, Tokens, sparse_attention
from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.fused.rope import HeadNorms, KVScales, TokenPlaces, rope_and_store
from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import INDEX
from servetune.runtime.linear.layers import Input, Linear
from servetune.runtime.weights.shards import Weights


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_frequencies(rope: Mapping[str, Any], dim: int) -> torch.Tensor:
    turned = int(dim * rope.get("partial_rotary_factor", 1))
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned)
    if rope["rope_type"] != "llama3":
        return frequencies
    # Channels that turn often within the original context keep their speed, and slow ones are stretched.
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / rope["factor"] + kept * frequencies


@dataclass(frozen=True)
class Step:
    """What the layers of one pass share."""

    batch: Batch
    kv: KVCache
    group: str
    places: TokenPlaces
    rows: PagedRows
    gemm: Gemm

    @classmethod
    def of(cls, batch: Batch, kv: KVCache, group: str, frequencies: torch.Tensor, gemm: Gemm) -> "Step":
        angles, addresses = batch.positions[:, None] * frequencies, kv.address(group, batch)
        places = TokenPlaces(angles.cos(), angles.sin(), addresses.pages, addresses.offsets)
        return cls(batch, kv, group, places, addresses.rows, gemm)


@dataclass(frozen=True)
class Indexer:
    projection: Linear  # a query for each KV head, then the one key
    norms: HeadNorms
    sparsity: Sparsity
    layer: int  # in its own KV group, which is paged as the target's is

    def __call__(self, normed: Input, step: Step) -> Index:
        (keys,) = step.kv.layer(INDEX, self.layer)
        queries = rope_and_store(self.projection(normed, step.gemm), keys, None, step.places, self.norms)
        return Index(queries, keys, self.sparsity)


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    head_norms: HeadNorms | None
    out: Linear
    layer: int
    kv_scales: KVScales | None = None
    indexer: Indexer | None = None

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        return self.qkv.takes_mxfp8(gemm) and not self.indexer

    @property
    def fp8_scaling(self) -> Scaling | None:
        return None if self.indexer else self.qkv.fp8_scaling

    def __call__(self, normed: Input, step: Step, kept: torch.Tensor | None = None) -> torch.Tensor:
        """`normed` is rounded already if this takes MXFP8. `kept` limits the result to some tokens."""
        gemm, (keys, values) = step.gemm, step.kv.layer(step.group, self.layer)
        projected = self.qkv(normed, gemm, self.takes_mxfp8(gemm))
        scales = self.kv_scales if keys.dtype == torch.float8_e4m3fn else None
        queries = rope_and_store(projected, keys, values, step.places, self.head_norms, scales)
        rounded = self.out.takes_mxfp8(gemm) and not scales
        if self.indexer:
            tokens, index = Tokens(step.batch.row, step.batch.positions), self.indexer(normed, step)
            attended = sparse_attention(queries, keys, values, step.rows, tokens, index, rounded)
        else:
            attended = paged_attention(queries, keys, values, step.rows, rounded)
        attended = attended if kept is None else attended[kept]
        attended = scales.restored(attended) if scales else attended
        return self.out(attended.flatten(1), gemm, rounded)

    def store_kv(self, normed: Input, step: Step) -> None:
        """For a layer with no indexer, whose output nobody reads."""
        keys, values = step.kv.layer(step.group, self.layer)
        scales = self.kv_scales if keys.dtype == torch.float8_e4m3fn else None
        rope_and_store(self.qkv(normed, step.gemm), keys, values, step.places, self.head_norms, scales)


def load_kv_scales(config: Any, weights: Weights, prefix: str) -> KVScales | None:
    return weights.kv_scales(prefix, weights.ranks.kv_heads(config.num_key_value_heads))


def load_projections(
    config: Any, weights: Weights, prefix: str, inputs: int, qkv_bias: bool = False, out_bias: bool = False
) -> tuple[Linear, Linear]:
    dim, ranks = head_dim(config), weights.ranks
    queries = ranks.dense(config.num_attention_heads, "attention heads").times(dim)
    keys = ranks.kv_heads(config.num_key_value_heads).times(dim)
    qkv = {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys}
    out = {f"{prefix}.o_proj": config.hidden_size}
    return weights.linear(qkv, inputs, qkv_bias), weights.linear(out, queries, out_bias)
