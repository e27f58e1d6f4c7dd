"""What a checkpoint's config files say, read without torch or transformers."""

import json
from importlib.resources import files as package_files
from typing import Any

from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import RunWarning
from servetune.runtime.weights.files import ModelFiles

_MXFP8_NAMES = {"mxfp8", "mxfp8-quantized"}
_NVFP4_NAMES = {"nvfp4", "w4a16_nvfp4", "nvfp4-pack-quantized"}
_FP8_NAMES = {"fp8", "float-quantized", "fp8_per_channel_per_token"}
_PRESETS: dict[str, dict[str, Any]] = json.loads(
    package_files(__package__).joinpath("presets.json").read_bytes()
)


def preset_of(path: str) -> dict[str, Any] | None:
    """The config of a model whose shape needs no download."""
    return _PRESETS.get(path)


def _formats(quantization: dict[str, Any]) -> set[str]:
    """Under MiniMax's, ModelOpt's or compressed-tensors' key. Mixed ones name it by layer or group."""
    if not quantization:
        return set()
    names = (quantization.get(key) for key in ("quant_algo", "format", "quant_method"))
    overall = next(filter(None, names), None)
    by_layer = [layer.get("quant_algo") for layer in (quantization.get("quantized_layers") or {}).values()]
    groups = quantization.get("config_groups") or {} if overall == "mixed-precision" else {}
    by_group = [group.get("format") or overall for group in groups.values()]
    return {str(name).lower() for name in by_layer or by_group or [overall]}


def _usual_name(name: str) -> str:
    if name in _MXFP8_NAMES | _NVFP4_NAMES:
        return "mxfp8" if name in _MXFP8_NAMES else "nvfp4"
    return "fp8" if "fp8" in name.split("_") or name == "float-quantized" else name


class StoredConfig:
    def __init__(self, path: str, random_weights: bool = False, revision: str | None = None) -> None:
        self._is_preset = random_weights and path in _PRESETS
        self._files = ModelFiles(path, revision=revision, may_be_unreachable=self._is_preset)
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
        if self.quantized_as and self.quantized_as <= _FP8_NAMES:
            return "fp8"
        if not self.quantized_as or self.quantized_as - _MXFP8_NAMES - _NVFP4_NAMES:
            return "none"
        return "nvfp4" if self.quantized_as & _NVFP4_NAMES else "mxfp8"

    @property
    def _schemes(self) -> list[dict[str, Any]]:
        """compressed-tensors' and ModelOpt's, for each group of layers."""
        groups = self._quantization.get("config_groups")
        return (
            [group for group in groups.values() if isinstance(group, dict)]
            if isinstance(groups, dict)
            else []
        )

    @property
    def has_block_scales(self) -> bool:
        strategies = ((scheme.get("weights") or {}).get("strategy") for scheme in self._schemes)
        return bool(self._quantization.get("weight_block_size")) or "block" in strategies

    @property
    def keeps_inputs_wide(self) -> bool:
        return any(scheme.get("weights") and not scheme.get("input_activations") for scheme in self._schemes)

    @property
    def format_name(self) -> str:
        """As `stored_as`, but it also names what only other engines read, such as awq."""
        if self.quantized_as and self.stored_as == "none":
            return "+".join(sorted(set(map(_usual_name, self.quantized_as))))
        return self.stored_as

    @property
    def commit(self) -> str | None:
        """None for a folder, and for a shape that needs no download."""
        return None if self._is_preset else self._files.commit

    def setting(self, name: str) -> Any:
        """Of the language model, which a multimodal checkpoint nests."""
        return (self._stored | (self._stored.get("text_config") or {})).get(name)

    def warnings(self) -> list[RunWarning]:
        """On the files that have been read so far."""
        if "generation_config.json" not in self._files.unchecked:
            return []
        text = (
            f"Offline, the cache cannot tell whether {self._files.path} has a generation_config.json, which "
            "names its stop tokens. Answers may run longer than they should. Run once with the hub in reach."
        )
        return [RunWarning("offline_file", text)]

    def _optional(self, name: str) -> dict[str, Any]:
        return {} if self._is_preset else self._files.json(name)
