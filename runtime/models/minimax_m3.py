"""MiniMax-M3's text model. A checkpoint's vision tower and MTP layers are not read."""

from typing import Any

import torch

from servetune.kernels.attention.sparse import Sparsity
from servetune.kernels.fused.activation import Clamp
from servetune.kernels.fused.rope import HeadNorms
from servetune.kernels.fused.routing import Router
from servetune.runtime.kv.geometry import INDEX, KVGeometry
from servetune.runtime.models.attention import Attention, Indexer, load_kv_scales, load_projections
from servetune.runtime.models.decoder import Decoder, Layer
from servetune.runtime.models.mlp import Experts, Mlp, load_experts, load_mlp
from servetune.runtime.weights.shards import Weights

MODEL_TYPES = ("minimax_m3_vl", "minimax_m3_vl_text")
# The published config spells these out. transformers takes them for granted, whatever a config says.
_TAKEN_FOR_GRANTED = {
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "n_shared_experts": 1,
    "sparse_score_type": "max",
    "sparse_init_block": 0,
    "index_values": False,
}


def text_settings(stored: dict[str, Any]) -> dict[str, Any]:
    text = dict(stored.get("text_config") or stored)
    sparse = text.get("sparse_attention_config") or {}
    tied = bool(stored.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    # transformers renamed the sparse layers' type after 5.17, and knows only one name. Flags work in both.
    if kinds := text.pop("layer_types", None):
        text["sparse_attention_config"] = sparse | {
            "sparse_attention_freq": [k != "full_attention" for k in kinds]
        }
    checked = {key: value for key, value in sparse.items() if key in _TAKEN_FOR_GRANTED}
    flags = zip(
        *(sparse.get(f"sparse_{key}", ()) for key in ("attention_freq", "disable_index_value")), strict=False
    )
    checked["index_values"] = any(is_sparse and not disabled for is_sparse, disabled in flags)
    return text | checked | {"model_type": MODEL_TYPES[1], "tie_word_embeddings": tied}


def unsupported(config: Any) -> str | None:
    rope = config.rope_parameters
    turned = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] != "default" or turned % 2 or not 0 < turned <= config.head_dim:
        return f"RoPE of type {rope['rope_type']!r} on {turned} channels (default is, on an even number)"
    for key, value in _TAKEN_FOR_GRANTED.items():
        if getattr(config, key, value) != value:
            return f"{key}={getattr(config, key)!r} ({value!r} is)"
    if _sparse_layers(config) and config.index_n_heads != config.num_key_value_heads:
        return "an indexer without one head for each KV head"
    if _sparse_layers(config) and (config.index_head_dim < turned or config.index_head_dim % 2):
        return f"index heads of {config.index_head_dim} channels, under RoPE on {turned}"
    if _sparse_layers(config) and config.index_local_blocks > config.index_topk_blocks:
        return "an indexer with more local blocks than it picks"
    return None


def has_experts(config: Any, index: int) -> bool:
    return config.mlp_layer_types[index] == "sparse"


def load(config: Any, weights: Weights) -> Decoder:
    layers, sparse = range(config.num_hidden_layers), _sparse_layers(config)
    return Decoder(
        config,
        weights,
        [_load_layer(config, weights, index) for index in layers],
        weights.gain_around_one("model.norm.weight", config.hidden_size),
        {INDEX: KVGeometry(len(sparse), 1, config.index_head_dim, parts=1)} if sparse else None,
    )


def _sparse_layers(config: Any) -> list[int]:
    return [
        index for index in range(config.num_hidden_layers) if config.layer_types[index] != "full_attention"
    ]


def _load_layer(config: Any, weights: Weights, index: int) -> Layer:
    prefix, hidden = f"model.layers.{index}", config.hidden_size
    attention, sparse = f"{prefix}.self_attn", _sparse_layers(config)

    def head_norms(kind: str, dim: int) -> HeadNorms:
        query, key = (weights.gain_around_one(f"{attention}.{kind}{name}_norm.weight", dim) for name in "qk")
        return HeadNorms(query, key, config.rms_norm_eps)

    qkv, out = load_projections(config, weights, attention, hidden)
    indexer = None
    if index in sparse:
        dim = config.index_head_dim
        queries = weights.ranks.kv_heads(config.index_n_heads).times(dim)
        outputs = {f"{attention}.index_q_proj": queries, f"{attention}.index_k_proj": dim}
        indexer = Indexer(
            weights.linear(outputs, hidden, quantize=False),
            head_norms("index_", dim),
            Sparsity(config.index_block_size, config.index_topk_blocks, config.index_local_blocks),
            sparse.index(index),
        )
    return Layer(
        weights.gain_around_one(f"{prefix}.input_layernorm.weight", hidden),
        Attention(
            qkv,
            head_norms("", config.head_dim),
            out,
            index,
            load_kv_scales(config, weights, attention),
            indexer,
        ),
        weights.gain_around_one(f"{prefix}.post_attention_layernorm.weight", hidden),
        _load_mlp(config, weights, f"{prefix}.mlp", index),
        config.rms_norm_eps,
    )


def _load_mlp(config: Any, weights: Weights, prefix: str, index: int) -> Mlp | Experts:
    hidden, clamp = config.hidden_size, Clamp(float(config.swiglu_alpha), float(config.swiglu_limit))
    if not has_experts(config, index):
        return load_mlp(weights, prefix, hidden, config.dense_intermediate_size, clamp=clamp)
    count, scale = config.num_local_experts, float(config.routed_scaling_factor)
    bias = weights.tensor(f"{prefix}.gate.e_score_correction_bias", count, dtype=torch.float32)
    shared = load_mlp(
        weights, f"{prefix}.shared_experts", hidden, config.shared_intermediate_size, clamp=clamp
    )
    router = Router(config.num_experts_per_tok, bias, True, scale, 0, count)
    return load_experts(weights, prefix, hidden, config.intermediate_size, router, clamp, shared)
