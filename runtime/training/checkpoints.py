"""What a training has done so far. A kill at any moment leaves each file whole or absent."""

import pickle
from pathlib import Path
from typing import Any

import torch

from servetune.runtime.base.errors import BadInput

CHECKPOINT_FORMAT = 1


def save_checkpoint(file: Path, content: Any) -> None:
    unfinished = file.with_name(f".{file.name}.new")
    torch.save({"format": CHECKPOINT_FORMAT, "content": content}, unfinished)
    unfinished.replace(file)


def load_checkpoint(file: Path) -> Any | None:
    if not file.exists():
        return None
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise BadInput(f"{file} is damaged. Remove it, and training will do that part again.") from None
    if stored["format"] != CHECKPOINT_FORMAT:
        raise BadInput(f"{file} is from a newer servetune. Use that, or remove {file.parent} to start anew.")
    return stored["content"]
