"""From a hub id or a folder to a model: its config is checked first, and its weights are loaded last."""

from typing import Any

import torch
from transformers import AutoConfig

from servetune.runtime.errors import BadInput
from servetune.runtime.models import llama
from servetune.runtime.models.base import Model
from servetune.runtime.models.files import ModelFiles
from servetune.runtime.models.text import ModelText
from servetune.runtime.models.weights import (
    CheckpointWeights,
    RandomWeights,
    ShapesOnly,
    Weights,
    open_safetensors,
)

# A family's module offers MODEL_TYPES, unsupported(config) and Decoder(config, weights).
FAMILIES = {model_type: family for family in (llama,) for model_type in family.MODEL_TYPES}


class ModelSource(ModelText):
    def __init__(self, path: str, random_weights: bool = False) -> None:
        super().__init__(path, random_weights)
        self._random_weights = random_weights
        self.config = checked_config(self._stored, self._files)
        transformed = " with transforms" if self._quantization.get("transform_config") else ""
        if self.quantized_as and (transformed or not self.stored_mxfp8):
            raise BadInput(
                f"model.path: {path} is quantised as {self.quantized_as!r}{transformed}, which is not "
                "supported. Use an unquantised or an MXFP8 checkpoint."
            )

    def load(self, dtype: torch.dtype, device: torch.device, quantized: bool, seed: int = 0) -> Model:
        weights: Weights
        if self._random_weights:
            weights = RandomWeights(dtype, device, quantized, seed)
        else:
            stored = open_safetensors(self._files)
            weights = CheckpointWeights(dtype, device, self._files, stored, quantized, self.stored_mxfp8)
        return self._built(weights)

    def outline(self) -> Model:
        """The model in MXFP8, for its shapes alone. No weight is read."""
        return self._built(ShapesOnly())

    def _built(self, weights: Weights) -> Model:
        model: Model = FAMILIES[self.config.model_type].Decoder(self.config, weights)
        return model

    def _setting(self, name: str) -> Any:
        return getattr(self.config, name)


def checked_config(stored: dict[str, Any], files: ModelFiles) -> Any:
    """A transformers config for an architecture that is supported in full."""
    model_type, named = stored.get("model_type"), f"{files.key}: {files.path}"
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise BadInput(
            f"{named} has model_type {model_type!r}, which is not supported. "
            f"Use a model of type {', '.join(FAMILIES)}."
        )
    try:
        config = AutoConfig.for_model(**stored)
        feature = FAMILIES[model_type].unsupported(config)
    except Exception as error:  # transformers' validators raise several unrelated types
        reason = " ".join(str(error).split())
        raise BadInput(f"{named} has a config.json that is not valid ({reason}). Mend it.") from None
    if feature:
        raise BadInput(f"{named} uses what is not supported: {feature}. Use another model.")
    return config
