"""A model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from servetune.runtime.base.errors import BadInput


class ModelFiles:
    """Fetches one file at a time, so that a model is refused before its weights are downloaded."""

    def __init__(self, path: str, key: str = "model.path") -> None:
        self.path = path
        self.key = key  # the config key that messages name
        self._is_folder = Path(path).is_dir()

    def find(self, name: str) -> Path | None:
        if self._is_folder:
            file = Path(self.path, name)
            return file if file.is_file() else None
        try:
            return Path(hf_hub_download(self.path, name))
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
            return None

    def require(self, name: str) -> Path:
        if file := self.find(name):
            return file
        if self._is_folder:
            raise BadInput(f"{self.key}: {self.path} has no {name}. Name a whole Hugging Face checkpoint.")
        raise BadInput(
            f"{self.key}: {self.path} is not a folder, and the Hugging Face hub gave no {name} for it. "
            "Check the spelling and the network, or run `hf auth login` for a gated model."
        )

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        """The object in a JSON file. An optional file that is absent reads as empty."""
        file = self.require(name) if required else self.find(name)
        if file is None:
            return {}
        try:
            content = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise BadInput(f"{file} cannot be read as JSON ({error}). Mend it or fetch it again.") from None
        if not isinstance(content, dict):
            raise BadInput(f"{file} must hold a JSON object. Mend it or fetch it again.")
        return content
