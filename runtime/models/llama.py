"""The Llama decoder, and Qwen2 and Qwen3, which differ from it only in biases and per-head norms."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from servetune.kernels.activation import silu_and_mul
from servetune.kernels.attention import PagedRows, paged_attention
from servetune.kernels.norm import add_rms_norm
from servetune.kernels.rope import HeadNorms, TokenPlaces, rope_and_store
from servetune.runtime.batch import Batch
from servetune.runtime.kv import KVCache
from servetune.runtime.kv_geometry import TARGET, KVGeometry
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


def head_dim(config: Any) -> int:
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


def place_tokens(
    batch: Batch, kv: KVCache, group: str, frequencies: torch.Tensor
) -> tuple[TokenPlaces, PagedRows]:
    angles, addresses = batch.positions[:, None] * frequencies, kv.address(group, batch)
    return TokenPlaces(angles.cos(), angles.sin(), addresses.pages, addresses.offsets), addresses.rows


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear
    eps: float

    def __call__(
        self,
        residual: torch.Tensor,
        normed: torch.Tensor,
        cache: tuple[torch.Tensor, torch.Tensor],
        where: tuple[TokenPlaces, PagedRows],
        gemm: Gemm,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual after attention, and the MLP's update, which the next norm adds to it.

        `normed` is rounded already if `qkv` takes MXFP8.
        """
        projected = self.qkv(normed, gemm, rounded=self.qkv.takes_mxfp8(gemm))
        queries = rope_and_store(projected, *cache, where[0], self.head_norms)
        rounded = self.out.takes_mxfp8(gemm)
        update = self.out(paged_attention(queries, *cache, where[1], rounded).flatten(1), gemm, rounded)
        rounded = self.gate_up.takes_mxfp8(gemm)
        residual, normed = add_rms_norm(residual, update, self.mlp_norm, self.eps, rounded)
        gate_up = self.gate_up(normed, gemm, rounded)
        rounded = self.down.takes_mxfp8(gemm)
        return residual, self.down(silu_and_mul(gate_up, rounded), gemm, rounded)


def load_layer(config: Any, weights: Weights, prefix: str, attention_inputs: int) -> Layer:
    hidden, width, dim = config.hidden_size, config.intermediate_size, head_dim(config)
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
    return Layer(
        attention_norm=weights.tensor(f"{prefix}.input_layernorm.weight", hidden),
        qkv=weights.linear(qkv, attention_inputs, attention_bias or is_qwen2),
        head_norms=head_norms,
        out=weights.linear({f"{attention}.o_proj": hidden}, queries, attention_bias),
        mlp_norm=weights.tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_up=weights.linear({f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}, hidden, mlp_bias),
        down=weights.linear({f"{mlp}.down_proj": hidden}, width, mlp_bias),
        eps=config.rms_norm_eps,
    )


class Decoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self.dtype, self.device = weights.dtype, weights.device
        layers, hidden, dim = config.num_hidden_layers, config.hidden_size, head_dim(config)
        self.kv_groups: Mapping[str, KVGeometry] = {
            TARGET: KVGeometry(layers, config.num_key_value_heads, dim)
        }
        self._eps: float = config.rms_norm_eps
        self._frequencies = rope_frequencies(config.rope_parameters, dim).to(self.device)
        self.embedding = weights.tensor("model.embed_tokens.weight", config.vocab_size, hidden)
        self._layers = [
            load_layer(config, weights, f"model.layers.{index}", hidden) for index in range(layers)
        ]
        self._norm = weights.tensor("model.norm.weight", hidden)
        self.head = (
            Linear((self.embedding,))
            if config.tie_word_embeddings
            else weights.linear({"lm_head": config.vocab_size}, hidden, bias=False, quantize=False)
        )

    def forward(
        self, batch: Batch, kv: KVCache, gemm: Gemm, taps: Sequence[int] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        where = place_tokens(batch, kv, TARGET, self._frequencies)
        residual, update = self.embedding.index_select(0, batch.tokens), None
        entering = {}
        for index, layer in enumerate(self._layers):
            rounded = layer.qkv.takes_mxfp8(gemm)
            residual, normed = add_rms_norm(residual, update, layer.attention_norm, self._eps, rounded)
            if index in taps:
                entering[index] = residual
            residual, update = layer(residual, normed, kv.layer(TARGET, index), where, gemm)
        entering[len(self._layers)], hidden = add_rms_norm(residual, update, self._norm, self._eps)
        return hidden, [entering[index] for index in taps]

    def linears(self) -> Iterator[Linear]:
        for layer in self._layers:
            yield from (layer.qkv, layer.out, layer.gate_up, layer.down)
        yield self.head
