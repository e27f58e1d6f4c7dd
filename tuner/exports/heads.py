"""A draft head in the form that an engine loads."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.runtime.drafts.head_keys import (
    COMPACT_KEY,
    declared_taps,
    default_taps,
    norms_of,
    with_taps,
)
from servetune.runtime.weights.files import ModelFiles
from servetune.runtime.weights.stored_config import StoredConfig
from servetune.tuner.base.files import write
from servetune.tuner.config.schema import Config

# SGLang takes the first for the plain model, and knows a head only by the second.
_PLAIN_LLAMA, _LLAMA_HEAD = "LlamaForCausalLM", "LlamaForCausalLMEagle3"


@dataclass(frozen=True)
class Head:
    path: str
    taps: tuple[int, ...] | None  # None if the target's config does not count its layers
    is_speculators: bool = False  # a layout of vLLM's
    norms: tuple[str, ...] = ()  # the optional ones that it has
    revision: str | None = None  # of a hub id
    context_limit: int | None = None


def servable_head(config: Config, folder: Path, expand: Callable[[Path], None]) -> Head | None:
    """The head itself if it will do, or else a copy in `folder`. `expand` writes a compact head in full."""
    draft = config.draft
    if not (draft.has_a_head and draft.tokens):
        return None
    files = ModelFiles(draft.path or str(folder), "draft.path", draft.revision)
    if not draft.path or COMPACT_KEY in files.json("config.json", required=True):
        expand(folder)
        files = ModelFiles(str(folder))
    stored = files.json("config.json")
    taps = draft.layer_ids or declared_taps(stored) or _default_taps(config)
    is_speculators = "speculators_model_type" in stored
    wanted = dict(stored)
    if taps and not (is_speculators and list(taps) == declared_taps(stored)):
        wanted = with_taps(stored, taps)
    if stored.get("architectures") == [_PLAIN_LLAMA]:
        wanted["architectures"] = [_LLAMA_HEAD]
    if wanted != stored:
        files = _copy(files, wanted, folder)
    limit = _context_limit(stored)
    return Head(files.path, tuple(taps or ()) or None, is_speculators, norms_of(stored), files.commit, limit)


def own_head(config: Config, folder: Path | None = None) -> Head | None:
    """For our own server, which has the bundled ones. A local one is copied to `folder`, if there is one."""
    draft = config.draft
    if not draft.path:
        return None
    files = ModelFiles(draft.path, "draft.path", draft.revision)
    stored, path = files.json("config.json", required=True), files.path
    if folder and Path(path).is_dir():
        _copy(files, stored, folder)
        path = f"./{folder.name}"  # launch.sh starts the server beside it
    return Head(path, None, revision=files.commit, context_limit=_context_limit(stored))


def _context_limit(stored: dict[str, Any]) -> int | None:
    limit: int | None = (stored.get("transformer_layer_config") or stored).get("max_position_embeddings")
    return limit


def _default_taps(config: Config) -> tuple[int, ...] | None:
    """They are always written, since on some models an engine's own default is another."""
    model = config.model
    layers = StoredConfig(model.path, model.random_weights, model.revision).setting("num_hidden_layers")
    return default_taps(layers) if layers else None


def _copy(files: ModelFiles, config: dict[str, Any], folder: Path) -> ModelFiles:
    if files.path != str(folder):
        folder.mkdir(parents=True)
        index = files.json("model.safetensors.index.json")
        names = {"model.safetensors", "pytorch_model.bin", *index.get("weight_map", {}).values()}
        for file in filter(None, map(files.find, (*names, "model.safetensors.index.json"))):
            shutil.copyfile(file, folder / file.name)
    write(folder / "config.json", json.dumps(config, indent=2) + "\n")
    return ModelFiles(str(folder))
