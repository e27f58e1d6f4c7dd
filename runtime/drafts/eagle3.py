"""EAGLE3 chain drafting.

Draft slot i holds the target's features at position i and the token at i + 1, and predicts token i + 2.
Each step runs the head over the verified tokens with true features, which replaces the KV that it
wrote while guessing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from servetune.kernels.fused.norm import add_rms_norm
from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.base import DrafterOutline, Proposal, Verified
from servetune.runtime.drafts.head_files import LAYER, open_head_tensors, read_head_config, save_full
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import DRAFT, KVGeometry
from servetune.runtime.linear.layers import Embedding, Linear
from servetune.runtime.models import llama
from servetune.runtime.models.attention import Step, head_dim, rope_frequencies
from servetune.runtime.models.base import Model
from servetune.runtime.weights.checkpoint import CheckpointWeights
from servetune.runtime.weights.files import ModelFiles
from servetune.runtime.weights.shards import Placement, ShapesOnly

_NOT_FOR_SERVING = ("t2d", "inv_freq", "verifier_lm_head.weight", "verifier_norm.weight")


def load(spec: DraftSpec, target: Model, target_config: Any) -> "Eagle3":
    return Eagle3(_files_of(spec), target, target_config, spec.layer_ids)


def outline(spec: DraftSpec, target_config: Any) -> DrafterOutline:
    """Of a head's weights, only its layer is counted."""
    layer = read_head_config(_files_of(spec), target_config, spec.layer_ids).layer

    def on_rank(placement: Placement) -> tuple[Mapping[str, KVGeometry], int]:
        weights = ShapesOnly(placement)
        llama.load_layer(layer, weights, LAYER, attention_inputs=2 * layer.hidden_size)
        return _kv_groups(layer), weights.nbytes

    return on_rank


def _files_of(spec: DraftSpec) -> ModelFiles:
    if spec.path:
        return ModelFiles(spec.path, "draft.path", spec.revision)
    return ModelFiles(str(Path(__file__).with_name("heads") / spec.name), f"draft={spec.name}")


def _kv_groups(layer: Any) -> Mapping[str, KVGeometry]:
    return {DRAFT: KVGeometry(1, layer.num_key_value_heads, head_dim(layer))}


class Eagle3:
    def __init__(
        self, files: ModelFiles, target: Model, target_config: Any, taps: Sequence[int] | None = None
    ) -> None:
        self._files = files
        self.config = config = read_head_config(files, target_config, taps)
        layer, width = config.layer, target_config.hidden_size
        hidden, dim = layer.hidden_size, head_dim(layer)
        self.taps, self.context_limit = config.taps, int(layer.max_position_embeddings)
        self.kv_groups = _kv_groups(layer)
        self.grouped_query: bool = layer.num_key_value_heads < layer.num_attention_heads

        stored = open_head_tensors(files, config.compact)
        weights = CheckpointWeights(Placement(target.dtype, target.device, ranks=target.ranks), files, stored)
        joined = len(self.taps) * width
        self._tap_norms = [
            weights.tensor(f"fc_norm.{i}.weight", width) for i in range(len(self.taps)) if config.fc_norm
        ]
        self._joined_norm = weights.tensor("input_norm.weight", joined) if config.norm_before_fc else None
        self._fc = weights.linear({"fc": hidden}, joined, bias="fc.bias" in stored)
        self._layer = llama.load_layer(layer, weights, LAYER, attention_inputs=2 * hidden)
        self._hidden_norm = weights.tensor(f"{LAYER}.hidden_norm.weight", hidden)
        self._final_norm = weights.tensor("norm.weight", hidden)
        self._frequencies = rope_frequencies(layer.rope_parameters, dim).to(target.device)

        # What the head leaves out is the target's, if that has the right shape.
        borrows, vocabulary = hidden == width, config.draft_vocab_size
        reduced = vocabulary != layer.vocab_size
        self._embedding = target.embedding
        if "embed_tokens.weight" in stored or not borrows:
            self._embedding = weights.embedding("embed_tokens", layer.vocab_size, hidden)
        self._target_ids = torch.arange(vocabulary, dtype=torch.int32, device=target.device)
        if "d2t" in stored or reduced:
            self._target_ids += weights.read("d2t", (vocabulary,), (torch.int64, torch.int32)).to(
                target.device
            )
        if not 0 <= self._target_ids.min() <= self._target_ids.max() < layer.vocab_size:
            raise BadInput(f"{files.key}: d2t in {files.path} leaves the vocabulary. It must hold offsets.")
        if config.compact:
            own = target.ranks.vocabulary(layer.vocab_size)
            self._head = Linear(
                (Embedding(target.head.dense(target.dtype), own, target.ranks)(self._target_ids),)
            )
        elif "lm_head.weight" in stored or reduced or not borrows:
            self._head = weights.head("lm_head", vocabulary, hidden)
        else:
            self._head = target.head
        # A norm that the config forgets to declare would cost acceptance and raise no error.
        for name in sorted(name for name in weights.unread if not name.endswith(_NOT_FOR_SERVING)):
            raise BadInput(
                f"{files.key}: {files.path} holds {name}, which its config.json does not call for."
            )

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> Proposal:
        batch = verified.shifted_batch()
        carried, normed = self._forward(batch, self._features(verified.taps, gemm), kv, gemm)
        carried, normed = carried[verified.last_kept], normed[verified.last_kept]
        guesses = [self._guess(normed, gemm)]
        starts = torch.arange(len(normed) + 1, dtype=torch.int32, device=normed.device)
        batch = replace(batch, row=starts[:-1], query_starts=starts, lengths=verified.kept_lengths)
        for _ in range(length - 1):
            batch = replace(batch, tokens=guesses[-1], positions=batch.lengths, lengths=batch.lengths + 1)
            carried, normed = self._forward(batch, carried, kv, gemm)
            guesses.append(self._guess(normed, gemm))
        return Proposal(torch.stack(guesses, dim=1), torch.full_like(verified.known, length))

    def keep_up(self, verified: Verified, kv: KVCache, gemm: Gemm) -> None:
        _, inputs, step = self._layer_inputs(
            verified.shifted_batch(), self._features(verified.taps, gemm), kv, gemm
        )
        self._layer.attention.store_kv(inputs, step)

    def export(self, folder: Path) -> None:
        """Writes a compact head out in full."""
        tensors = {name: read() for name, read in open_head_tensors(self._files, compact=True).items()}
        tensors["lm_head.weight"] = self._head.dense(torch.bfloat16)
        save_full(folder, self._files.json("config.json"), tensors)

    def _norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return add_rms_norm(x, None, weight, self._layer.eps)[1]

    def _features(self, taps: list[torch.Tensor], gemm: Gemm) -> torch.Tensor:
        joined = torch.cat(list(map(self._norm, taps, self._tap_norms)) or taps, dim=1)
        return self._fc(joined if self._joined_norm is None else self._norm(joined, self._joined_norm), gemm)

    def _layer_inputs(
        self, batch: Batch, features: torch.Tensor, kv: KVCache, gemm: Gemm
    ) -> tuple[torch.Tensor, torch.Tensor, Step]:
        embedded = self._norm(self._embedding(batch.tokens), self._layer.attention_norm)
        normed = self._norm(features, self._hidden_norm)
        residual = normed if self.config.norm_before_residual else features
        return (
            residual,
            torch.cat([embedded, normed], dim=1),
            Step.of(batch, kv, DRAFT, self._frequencies, gemm),
        )

    def _forward(
        self, batch: Batch, features: torch.Tensor, kv: KVCache, gemm: Gemm
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What the next draft step takes as its features, and what the LM head takes."""
        residual, update = self._layer(*self._layer_inputs(batch, features, kv, gemm))
        output, normed = add_rms_norm(residual, update, self._final_norm, self._layer.eps)
        return normed if self.config.norm_output else output, normed

    def _guess(self, normed: torch.Tensor, gemm: Gemm) -> torch.Tensor:
        return self._target_ids[self._head(normed, gemm).argmax(-1)]
