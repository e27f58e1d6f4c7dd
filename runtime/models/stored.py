"""What a checkpoint's config files say, read without torch or transformers."""

import json
from importlib.resources import files as package_files
from typing import Any

from servetune.runtime.models.files import ModelFiles

_PRESETS = json.loads(package_files(__package__).joinpath("presets.json").read_bytes())


class StoredConfig:
    def __init__(self, path: str, random_weights: bool = False) -> None:
        self._files = ModelFiles(path)
        self._is_preset = random_weights and path in _PRESETS
        self._stored = _PRESETS[path] if self._is_preset else self._files.json("config.json", required=True)
        quantization = self._stored.get("quantization_config") or self._optional("hf_quant_config.json")
        self._quantization = quantization | quantization.get("quantization", {})

    @property
    def quantized_as(self) -> str | None:
        """Under MiniMax's, ModelOpt's or compressed-tensors' key."""
        names = (self._quantization.get(key) for key in ("quant_algo", "format", "quant_method"))
        return str(next(filter(None, names), None)) if self._quantization else None

    @property
    def stored_mxfp8(self) -> bool:
        return str(self.quantized_as).lower() in ("mxfp8", "mxfp8-quantized")

    def _optional(self, name: str) -> dict[str, Any]:
        return {} if self._is_preset else self._files.json(name)
