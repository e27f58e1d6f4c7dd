"""From a hub id or a folder to a model: its config is checked first, and its weights are loaded last."""

from typing import Any

import torch
from transformers import AutoConfig

from servetune.kernels.shapes.gemm import Format, Quantization
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import RunWarning
from servetune.runtime.models import llama, minimax_m3
from servetune.runtime.models.base import Model
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.weights.checkpoint import CheckpointWeights, StoredTensors, open_safetensors
from servetune.runtime.weights.files import ModelFiles
from servetune.runtime.weights.fp8_checkpoint import Fp8CheckpointWeights
from servetune.runtime.weights.names import by_our_names
from servetune.runtime.weights.shards import Placement, RandomWeights, ShapesOnly
from servetune.runtime.weights.text import ModelText

# A family's module offers MODEL_TYPES; text_settings(stored), the part of config.json for transformers to
# read; unsupported(config), which names what it would get wrong; has_experts(config, layer); and load.
FAMILIES: dict[str, Any] = {name: family for family in (llama, minimax_m3) for name in family.MODEL_TYPES}


class ModelSource(ModelText):
    def __init__(
        self, path: str, random_weights: bool = False, layers: int | None = None, revision: str | None = None
    ) -> None:
        """With `layers`, only the first so many."""
        super().__init__(path, random_weights, revision)
        self._has_untied_head = False
        self._random_weights = random_weights
        self.config = config = checked_config(self._stored, self._files)
        self._family = FAMILIES[config.model_type]
        if layers and layers > config.num_hidden_layers:
            raise BadInput(f"model.layers: {path} has {config.num_hidden_layers}. Use that many at most.")
        config.num_hidden_layers = layers or config.num_hidden_layers
        self.has_experts = any(self._family.has_experts(config, i) for i in range(config.num_hidden_layers))
        transformed = " with transforms" if self._quantization.get("transform_config") else ""
        if self.quantized_as and (transformed or self.stored_as == "none"):
            raise BadInput(
                f"model.path: {path} is quantised as {' and '.join(map(repr, sorted(self.quantized_as)))}"
                f"{transformed}, which is not supported. Use a checkpoint that is unquantised, "
                "or in FP8, MXFP8 or NVFP4."
            )

    def placement(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization, ranks: Ranks | None = None
    ) -> Placement:
        if quantization == "none":
            return Placement(dtype, device, ranks=ranks or Ranks())
        if self.stored_as not in ("none", quantization) and not self._random_weights:
            raise BadInput(
                f"model.quantization: {self._files.path} is stored as {self.stored_as}, and a second "
                f"rounding would lose more than {quantization} does. Use auto, or an unquantised checkpoint."
            )
        if quantization == "fp8":
            form = self._fp8_format()
            return Placement(dtype, device, form, form, ranks or Ranks())
        # As in the published mixed checkpoints: the experts hold nearly all the weights.
        mixed = "mxfp8" in self.quantized_as if self.quantized_as else self.has_experts
        linears: Format = "mxfp8" if mixed else quantization
        return Placement(dtype, device, linears, quantization, ranks or Ranks())

    def load(self, placement: Placement, seed: int = 0) -> Model:
        if self._random_weights:
            return self._family.load(self.config, RandomWeights(placement, seed))
        stored = by_our_names(open_safetensors(self._files))
        if self.config.tie_word_embeddings and _stores_another_head(stored):  # as transformers does
            self.config.tie_word_embeddings, self._has_untied_head = False, True
        reader = Fp8CheckpointWeights if self.stored_as == "fp8" else CheckpointWeights
        return self._family.load(
            self.config, reader(placement, self._files, stored, self.stored_as != "none")
        )

    def outline(self, placement: Placement) -> tuple[Model, int]:
        """The model for its shapes alone, and the bytes that it would take. No weight is read."""
        weights = ShapesOnly(placement)
        return self._family.load(self.config, weights), weights.nbytes

    def warnings(self) -> list[RunWarning]:
        text = (
            f"{self._files.path} sets tie_word_embeddings, but stores an lm_head that differs from its "
            "embeddings. servetune, transformers and vLLM 0.35 use that head, while vLLM 0.26 and SGLang "
            "ignore it. Set tie_word_embeddings to false in its config.json."
        )
        return super().warnings() + ([RunWarning("untied_head", text)] if self._has_untied_head else [])

    def _fp8_format(self) -> Format:
        if self.stored_as != "fp8":
            return "fp8"
        if self.keeps_inputs_wide:
            raise BadInput(
                f"model.quantization: {self._files.path} has FP8 weights for unquantised inputs (W8A16), and "
                "fp8 would quantise those too. Use model.quantization=none, which widens the weights."
            )
        return "fp8_block" if self.has_block_scales else "fp8"

    def _setting(self, name: str) -> Any:
        return getattr(self.config, name)


def _stores_another_head(stored: StoredTensors) -> bool:
    if not {"lm_head.weight", "model.embed_tokens.weight"} <= stored.keys():
        return False
    head, embeddings = stored["lm_head.weight"](), stored["model.embed_tokens.weight"]()
    return not torch.equal(head.to(embeddings.dtype), embeddings)


def checked_config(stored: dict[str, Any], files: ModelFiles) -> Any:
    """A transformers config for an architecture that is supported in full."""
    model_type, named = stored.get("model_type"), f"{files.key}: {files.path}"
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise BadInput(
            f"{named} has model_type {model_type!r}, which is not supported. "
            f"Use a model of type {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    try:
        config = AutoConfig.for_model(**family.text_settings(stored))
        feature = family.unsupported(config)
        if config.num_attention_heads % config.num_key_value_heads:
            feature = "a head count that is no multiple of the KV head count"
        routed = sum(family.has_experts(config, layer) for layer in range(config.num_hidden_layers))
        if routed and not 1 <= config.num_experts_per_tok <= config.num_experts:
            feature = f"{config.num_experts_per_tok} experts for each token, out of {config.num_experts}"
    except Exception as error:  # transformers' validators raise several unrelated types
        reason = " ".join(str(error).split())
        raise BadInput(f"{named} has a config.json that is not valid ({reason}). Mend it.") from None
    if feature:
        raise BadInput(f"{named} uses what is not supported: {feature}. Use another model.")
    return config
