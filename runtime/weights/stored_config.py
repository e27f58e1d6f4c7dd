"""What a checkpoint's config files say, read without torch or transformers."""

import json
from importlib.resources import files as package_files
from typing import Any

from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights.files import ModelFiles

_MXFP8_NAMES = {"mxfp8", "mxfp8-quantized"}
_NVFP4_NAMES = {"nvfp4", "w4a16_nvfp4", "nvfp4-pack-quantized"}
_PRESETS = json.loads(package_files(__package__).joinpath("presets.json").read_bytes())


def _formats(quantization: dict[str, Any]) -> set[str]:
    """Under MiniMax's, ModelOpt's or compressed-tensors' key. ModelOpt's mixed ones name each layer's."""
    if not quantization:
        return set()
    layers = quantization.get("quantized_layers") or {}
    names = (quantization.get(key) for key in ("quant_algo", "format", "quant_method"))
    each = [layer.get("quant_algo") for layer in layers.values()] or [next(filter(None, names), None)]
    return {str(name).lower() for name in each}


class StoredConfig:
    def __init__(self, path: str, random_weights: bool = False) -> None:
        self._files = ModelFiles(path)
        self._is_preset = random_weights and path in _PRESETS
        self._stored = _PRESETS[path] if self._is_preset else self._files.json("config.json", required=True)
        quantization = self._stored.get("quantization_config") or self._optional("hf_quant_config.json")
        self.model_type = str(self._stored.get("model_type"))
        try:
            self._quantization = quantization | quantization.get("quantization", {})
            self.quantized_as = _formats(self._quantization)
        except (AttributeError, TypeError):
            raise BadInput(
                f"model.path: the quantisation settings of {path} are not valid. Mend it or fetch it again."
            ) from None

    @property
    def stored_as(self) -> Quantization:
        """The narrowest format that it holds. One that the runtime does not read counts as none."""
        if not self.quantized_as or self.quantized_as - _MXFP8_NAMES - _NVFP4_NAMES:
            return "none"
        return "nvfp4" if self.quantized_as & _NVFP4_NAMES else "mxfp8"

    def _optional(self, name: str) -> dict[str, Any]:
        return {} if self._is_preset else self._files.json(name)
