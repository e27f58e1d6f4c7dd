"""From a hub id or a folder to a model: its config is checked first, and its weights are loaded last."""

import json
from functools import cached_property
from importlib.resources import files as package_files
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from servetune.runtime.errors import BadInput
from servetune.runtime.models import llama
from servetune.runtime.models.base import Model
from servetune.runtime.models.files import ModelFiles
from servetune.runtime.models.weights import (
    CheckpointWeights,
    RandomWeights,
    ShapesOnly,
    Weights,
    open_safetensors,
)

# A family's module offers MODEL_TYPES, unsupported(config) and Decoder(config, weights).
FAMILIES = {model_type: family for family in (llama,) for model_type in family.MODEL_TYPES}

_PRESETS = json.loads(package_files(__package__).joinpath("presets.json").read_bytes())


class ModelSource:
    def __init__(self, path: str, random_weights: bool = False) -> None:
        self._files = ModelFiles(path)
        self._random_weights = random_weights
        self._is_preset = random_weights and path in _PRESETS
        stored = _PRESETS[path] if self._is_preset else self._files.json("config.json", required=True)
        self.config = checked_config(stored, self._files)
        self.context_limit: int = self.config.max_position_embeddings
        self.vocab_size: int = self.config.vocab_size
        quantization = stored.get("quantization_config") or self._optional("hf_quant_config.json")
        self.stored_mxfp8 = _declares_mxfp8(quantization, path)
        stop = self._optional("generation_config.json").get("eos_token_id", self.config.eos_token_id)
        self.stop_tokens = frozenset(stop if isinstance(stop, list) else [] if stop is None else [stop])

    @cached_property
    def tokenizer(self) -> Any | None:
        # Without these files transformers builds an empty tokenizer rather than fail.
        if not any(self._files.find(name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            return None
        try:
            return AutoTokenizer.from_pretrained(self._files.path, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise BadInput(
                f"model.path: the tokenizer of {self._files.path} cannot be loaded ({error}). Fetch it again."
            ) from None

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

    def _optional(self, name: str) -> dict[str, Any]:
        return {} if self._is_preset else self._files.json(name)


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


def _declares_mxfp8(quantization: dict[str, Any], path: str) -> bool:
    """Recognises MiniMax's, ModelOpt's and compressed-tensors' spelling, and refuses other formats."""
    if not quantization:
        return False
    flat = quantization | quantization.get("quantization", {})
    name = str(flat.get("quant_algo") or flat.get("format") or flat.get("quant_method"))
    if name.lower() not in ("mxfp8", "mxfp8-quantized") or flat.get("transform_config"):
        transformed = " with transforms" if flat.get("transform_config") else ""
        raise BadInput(
            f"model.path: {path} is quantised as {name!r}{transformed}, which is not supported. "
            "Use an unquantised or an MXFP8 checkpoint."
        )
    return True
