"""A stack of pre-norm layers between an embedding and an LM head. A family says what is in a layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from servetune.kernels.fused.norm import add_rms_norm, add_rms_norm_to_fp8
from servetune.kernels.gemm.routes import Gemm
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import TARGET, KVGeometry
from servetune.runtime.linear.layers import Input
from servetune.runtime.models.attention import Attention, Step, head_dim, rope_frequencies
from servetune.runtime.models.mlp import Experts, Mlp
from servetune.runtime.weights.shards import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    attention: Attention
    mlp_norm: torch.Tensor
    mlp: Mlp | Experts
    eps: float

    def __call__(
        self, residual: torch.Tensor, normed: Input, step: Step, kept: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual after attention, and the MLP's update, which the next norm adds to it.

        With `kept`, both are only of the tokens that it lists.
        """
        update = self.attention(normed, step, kept)
        residual = residual if kept is None else residual[kept]
        residual, normed = _normed_for(self.mlp, step.gemm, residual, update, self.mlp_norm, self.eps)
        return residual, self.mlp(normed, step, self.mlp.takes_mxfp8(step.gemm))


def _normed_for(
    sublayer: Attention | Mlp | Experts,
    gemm: Gemm,
    residual: torch.Tensor,
    update: torch.Tensor | None,
    gain: torch.Tensor,
    eps: float,
) -> tuple[torch.Tensor, Input]:
    """The new residual, and its norm in the form that the sublayer multiplies."""
    if scaling := sublayer.fp8_scaling:
        return add_rms_norm_to_fp8(residual, update, gain, eps, scaling)
    return add_rms_norm(residual, update, gain, eps, sublayer.takes_mxfp8(gemm))


class Decoder:
    def __init__(
        self,
        config: Any,
        weights: Weights,
        layers: Sequence[Layer],
        norm: torch.Tensor,
        other_kv: Mapping[str, KVGeometry] | None = None,
    ) -> None:
        self.dtype, self.device, self.ranks = weights.dtype, weights.device, weights.ranks
        sizes, dim = (config.vocab_size, config.hidden_size), head_dim(config)
        self.kv_groups: Mapping[str, KVGeometry] = {
            TARGET: KVGeometry(len(layers), config.num_key_value_heads, dim),
            **(other_kv or {}),
        }
        self._layers, self._norm, self._eps = layers, norm, config.rms_norm_eps
        self._frequencies = rope_frequencies(config.rope_parameters, dim).to(self.device)
        self.embedding = weights.embedding("model.embed_tokens", *sizes)
        self.head = weights.head("lm_head", *sizes, self.embedding if config.tie_word_embeddings else None)

    def forward(
        self,
        batch: Batch,
        kv: KVCache,
        gemm: Gemm,
        taps: Sequence[int] = (),
        wanted: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        step = Step.of(batch, kv, TARGET, self._frequencies, gemm)
        residual, update = self.embedding(batch.tokens), None
        entering, depth = {}, len(self._layers)
        # Once the last layer has stored its KV, the other tokens of a prompt have done their part.
        narrows = wanted is not None and len(wanted) < len(residual) and depth not in taps
        for index, layer in enumerate(self._layers):
            gain = layer.attention_norm
            residual, normed = _normed_for(layer.attention, gemm, residual, update, gain, self._eps)
            if index in taps:
                entering[index] = residual
            residual, update = layer(
                residual, normed, step, wanted if narrows and index == depth - 1 else None
            )
        entering[depth], hidden = add_rms_norm(residual, update, self._norm, self._eps)
        return hidden if narrows or wanted is None else hidden[wanted], [entering[index] for index in taps]

    def gemms(self) -> Counter[Shape]:
        shapes = Counter[Shape]()
        for layer in self._layers:
            attention = layer.attention
            for part in (
                attention.qkv,
                attention.out,
                layer.mlp,
                attention.indexer and attention.indexer.projection,
            ):
                shapes.update(part.gemms() if part else ())
        return shapes + Counter(self.head.gemms())
