"""A draft head in the form that other engines load."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servetune.runtime.drafts.head_keys import COMPACT_KEY, declared_taps, with_taps
from servetune.runtime.weights.files import ModelFiles
from servetune.tuner.base.files import write
from servetune.tuner.config.sections.serving import DraftConfig


@dataclass(frozen=True)
class Head:
    path: str
    taps: tuple[int, ...] | None  # None for the usual three, on which all engines agree
    is_speculators: bool = False  # a layout of vLLM's


def servable_head(draft: DraftConfig, folder: Path, expand: Callable[[Path], None]) -> Head | None:
    """The head itself if it will do, or else a copy in `folder`. `expand` writes a compact head in full."""
    if draft.name == "none":
        return None
    files = ModelFiles(draft.path or str(folder), "draft.path")
    if not draft.path or COMPACT_KEY in files.json("config.json", required=True):
        expand(folder)
        files = ModelFiles(str(folder))
    stored = files.json("config.json")
    taps = draft.layer_ids or declared_taps(stored)
    is_speculators = "speculators_model_type" in stored
    if not taps or stored == with_taps(stored, taps) or (is_speculators and not draft.layer_ids):
        return Head(files.path, tuple(taps) if taps else None, is_speculators)
    if files.path != str(folder):
        folder.mkdir(parents=True)
        index = files.json("model.safetensors.index.json")
        names = {"model.safetensors", "pytorch_model.bin", *index.get("weight_map", {}).values()}
        for file in filter(None, map(files.find, (*names, "model.safetensors.index.json"))):
            shutil.copyfile(file, folder / file.name)
    write(folder / "config.json", json.dumps(with_taps(stored, taps), indent=2) + "\n")
    return Head(str(folder), tuple(taps), is_speculators)
