"""EAGLE3 checkpoints: the public formats, and the compact one that servetune's own heads ship in."""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.head_keys import (
    COMPACT_FORMAT,
    COMPACT_KEY,
    NORM_FLAGS,
    declared_taps,
    default_taps,
    settings_of,
)
from servetune.runtime.models.source import checked_config
from servetune.runtime.weights.checkpoint import StoredTensors, open_safetensors
from servetune.runtime.weights.files import ModelFiles

LAYER = "layers.0"
_REQUIRED_FLAGS = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


@dataclass(frozen=True)
class HeadConfig:
    layer: Any  # a transformers config
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target layers whose input it reads
    compact: bool
    fc_norm: bool
    norm_before_fc: bool
    norm_before_residual: bool
    norm_output: bool


def read_head_config(files: ModelFiles, target: Any, taps: Sequence[int] | None = None) -> HeadConfig:
    """Refuses a head that does not fit `target`, a transformers config. `taps` overrides the head's own."""
    stored = files.json("config.json", required=True)
    layer_values = stored.get("transformer_layer_config") or stored
    layer = checked_config({"model_type": "llama"} | layer_values, files)
    values = settings_of(stored)
    config = HeadConfig(
        layer,
        values.get("draft_vocab_size") or layer.vocab_size,
        tuple(taps or declared_taps(stored) or default_taps(target.num_hidden_layers)),
        COMPACT_KEY in stored,
        *(bool(values.get(flag)) for flag in NORM_FLAGS),
    )
    if mismatch := _mismatch(config, values, target):
        raise BadInput(
            f"{files.key}: {files.path} {mismatch}. Use a head made for this model, or draft=none."
        )
    return config


def _mismatch(config: HeadConfig, values: Mapping[str, Any], target: Any) -> str | None:
    layer, layers = config.layer, target.num_hidden_layers
    features = values.get("target_hidden_size") or layer.hidden_size
    if values.get("speculators_model_type", "eagle3") != "eagle3" or values.get("num_hidden_layers", 1) != 1:
        return "is not an EAGLE3 head of one layer"
    if layer.model_type not in ("llama", "qwen2", "qwen3"):
        return f"has a layer of type {layer.model_type}, which is not supported in a head"
    if switched_off := [flag for flag in _REQUIRED_FLAGS if values.get(flag) is False]:
        return f"turns off {switched_off[0]}, which is not supported"
    if values.get(COMPACT_KEY, COMPACT_FORMAT) != COMPACT_FORMAT:
        return "is of a newer format than this servetune reads"
    if features != target.hidden_size:
        return f"reads a hidden size of {features}, and the target's is {target.hidden_size}"
    if layer.vocab_size != target.vocab_size:
        return f"is for a vocabulary of {layer.vocab_size}, and the target's is {target.vocab_size}"
    if not all(type(index) is int and 0 <= index <= layers for index in config.taps):
        return f"reads the layers {list(config.taps)} (see draft.layer_ids), and the target has {layers}"
    return None


def open_head_tensors(files: ModelFiles, compact: bool) -> StoredTensors:
    """Under the names that vLLM's format uses, whichever format the head is in."""
    has_safetensors = files.find("model.safetensors") or files.find("model.safetensors.index.json")
    pickled = None if has_safetensors else files.find("pytorch_model.bin")
    stored = _open_pickled(pickled) if pickled else open_safetensors(files)
    if compact:
        for name in [name for name in stored if f"{name}_scale" in stored]:
            stored[name] = partial(torch.mul, stored[name](), stored.pop(f"{name}_scale")())
    return {
        name.removeprefix("model.").replace("midlayer.", f"{LAYER}."): read for name, read in stored.items()
    }


def _open_pickled(file: Path) -> StoredTensors:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise BadInput(f"{file} is damaged, or holds more than tensors. Fetch it again.") from None
    return {name: tensor.detach for name, tensor in tensors.items()}


def save_full(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """In the format that vLLM loads."""
    narrowed = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
    _save(folder, {key: value for key, value in config.items() if key != COMPACT_KEY}, narrowed)


def save_compact(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    compact = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 1}
    for name, matrix in tensors.items():
        if matrix.ndim == 2 and name != "lm_head.weight":
            scale = matrix.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            compact |= {name: (matrix / scale).round().to(torch.int8), f"{name}_scale": scale}
    _save(folder, {**config, COMPACT_KEY: COMPACT_FORMAT}, compact)


def _save(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_host, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
