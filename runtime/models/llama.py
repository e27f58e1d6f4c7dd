"""Llama, and Qwen2, Qwen3 and Qwen3-MoE, which differ from it in biases, per-head norms and experts."""

from typing import Any

from servetune.kernels.fused.rope import HeadNorms
from servetune.kernels.fused.routing import Router
from servetune.runtime.models.attention import Attention, head_dim, load_kv_scales, load_projections
from servetune.runtime.models.decoder import Decoder, Layer
from servetune.runtime.models.mlp import Experts, Mlp, load_experts, load_mlp
from servetune.runtime.weights.shards import Weights

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")


def text_settings(stored: dict[str, Any]) -> dict[str, Any]:
    return stored


def unsupported(config: Any) -> str | None:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        return f"RoPE of type {rope['rope_type']!r} with these parameters (default and llama3 are)"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act!r} (silu is)"
    windowed = config.model_type == "qwen3_moe" and config.use_sliding_window
    if windowed or set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "sliding-window attention"
    return None


def has_experts(config: Any, index: int) -> bool:
    if config.model_type != "qwen3_moe" or index in config.mlp_only_layers:
        return False
    return config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0


def load(config: Any, weights: Weights) -> Decoder:
    hidden = config.hidden_size
    layers = [
        load_layer(config, weights, f"model.layers.{i}", hidden, i) for i in range(config.num_hidden_layers)
    ]
    return Decoder(config, weights, layers, weights.tensor("model.norm.weight", hidden))


def load_layer(config: Any, weights: Weights, prefix: str, attention_inputs: int, index: int = 0) -> Layer:
    hidden, eps, attention = config.hidden_size, config.rms_norm_eps, f"{prefix}.self_attn"
    is_qwen2 = config.model_type == "qwen2"
    bias = not is_qwen2 and config.attention_bias
    qkv, out = load_projections(config, weights, attention, attention_inputs, bias or is_qwen2, bias)
    head_norms = None
    if config.model_type.startswith("qwen3"):
        query, key = (weights.tensor(f"{attention}.{name}_norm.weight", head_dim(config)) for name in "qk")
        head_norms = HeadNorms(query, key, eps)
    return Layer(
        weights.tensor(f"{prefix}.input_layernorm.weight", hidden),
        Attention(qkv, head_norms, out, index, load_kv_scales(config, weights, attention)),
        weights.tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
        _load_mlp(config, weights, f"{prefix}.mlp", index),
        eps,
    )


def _load_mlp(config: Any, weights: Weights, prefix: str, index: int) -> Mlp | Experts:
    if has_experts(config, index):
        router = Router(config.num_experts_per_tok, None, config.norm_topk_prob, 1.0, 0, config.num_experts)
        width = config.moe_intermediate_size
        return load_experts(weights, prefix, config.hidden_size, width, router, gate_dtype=weights.dtype)
    bias = config.model_type == "llama" and config.mlp_bias
    return load_mlp(weights, prefix, config.hidden_size, config.intermediate_size, bias)
