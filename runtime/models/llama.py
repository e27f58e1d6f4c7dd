"""The Llama decoder, and Qwen2 and Qwen3, which differ from it only in biases and per-head norms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from servetune.kernels.activation import silu_and_mul
from servetune.kernels.attention import paged_attention
from servetune.kernels.norm import add_rms_norm
from servetune.kernels.rope import HeadNorms, TokenPlaces, rope_and_store
from servetune.runtime.batch import Batch
from servetune.runtime.kv import KVCache, KVGeometry
from servetune.runtime.linear import Gemm, Linear
from servetune.runtime.models.weights import Weights

MODEL_TYPES = ("llama", "qwen2", "qwen3")


def unsupported(config: Any) -> str | None:
    """What in a transformers config this module would get wrong, if anything."""
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        return f"RoPE of type {rope['rope_type']!r} with these parameters (default and llama3 are)"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act!r} (silu is)"
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "sliding-window attention"
    if config.num_attention_heads % config.num_key_value_heads:
        return "a head count that is no multiple of the KV head count"
    return None


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_frequencies(rope: Mapping[str, Any], dim: int) -> torch.Tensor:
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if rope["rope_type"] != "llama3":
        return frequencies
    # Channels that turn often within the original context keep their speed, and slow ones are stretched.
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / rope["factor"] + kept * frequencies


@dataclass(frozen=True)
class _Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


def _load_layer(config: Any, weights: Weights, prefix: str) -> _Layer:
    hidden, width, dim = config.hidden_size, config.intermediate_size, _head_dim(config)
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    is_qwen2 = config.model_type == "qwen2"
    attention_bias = not is_qwen2 and config.attention_bias
    mlp_bias = config.model_type == "llama" and config.mlp_bias
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    head_norms = None
    if config.model_type == "qwen3":
        query_gain, key_gain = (weights.tensor(f"{attention}.{name}_norm.weight", dim) for name in "qk")
        head_norms = HeadNorms(query_gain, key_gain, config.rms_norm_eps)
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return _Layer(
        attention_norm=weights.tensor(f"{prefix}.input_layernorm.weight", hidden),
        qkv=weights.linear(qkv, hidden, attention_bias or is_qwen2),
        head_norms=head_norms,
        out=weights.linear({f"{attention}.o_proj": hidden}, queries, attention_bias),
        mlp_norm=weights.tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_up=weights.linear({f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}, hidden, mlp_bias),
        down=weights.linear({f"{mlp}.down_proj": hidden}, width, mlp_bias),
    )


class Decoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self.dtype, self.device = weights.dtype, weights.device
        layers, hidden, dim = config.num_hidden_layers, config.hidden_size, _head_dim(config)
        self.kv_groups: Mapping[str, KVGeometry] = {
            "target": KVGeometry(layers, config.num_key_value_heads, dim, self.dtype)
        }
        self._eps: float = config.rms_norm_eps
        self._frequencies = rope_frequencies(config.rope_parameters, dim).to(self.device)
        self._embedding = weights.tensor("model.embed_tokens.weight", config.vocab_size, hidden)
        self._layers = [_load_layer(config, weights, f"model.layers.{index}") for index in range(layers)]
        self._norm = weights.tensor("model.norm.weight", hidden)
        self._head = (
            Linear((self._embedding,))
            if config.tie_word_embeddings
            else weights.linear({"lm_head": config.vocab_size}, hidden, bias=False, quantize=False)
        )

    def forward(self, batch: Batch, kv: KVCache, gemm: Gemm) -> torch.Tensor:
        angles = batch.positions[:, None] * self._frequencies
        places = TokenPlaces(angles.cos(), angles.sin(), batch.pages, batch.page_offsets)
        residual, update = self._embedding.index_select(0, batch.tokens), None
        for index, layer in enumerate(self._layers):
            keys, values = kv.layer("target", index)
            residual, x = add_rms_norm(residual, update, layer.attention_norm, self._eps)
            queries = rope_and_store(layer.qkv(x, gemm), keys, values, places, layer.head_norms)
            update = layer.out(paged_attention(queries, keys, values, batch.rows).flatten(1), gemm)
            residual, x = add_rms_norm(residual, update, layer.mlp_norm, self._eps)
            update = layer.down(silu_and_mul(layer.gate_up(x, gemm)), gemm)
        return add_rms_norm(residual, update, self._norm, self._eps)[1]

    def logits(self, hidden: torch.Tensor, gemm: Gemm) -> torch.Tensor:
        return self._head(hidden, gemm)

    def linears(self) -> Iterator[Linear]:
        for layer in self._layers:
            yield from (layer.qkv, layer.out, layer.gate_up, layer.down)
        yield self._head
