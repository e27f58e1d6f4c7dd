"""A model's files, in a folder or on the Hugging Face hub."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
)

from servetune.runtime.base.errors import BadInput

_HUB_ERRORS = (EntryNotFoundError, HfHubHTTPError, HFValidationError)


class ModelFiles:
    """Fetches one file at a time, so that a model is refused before its weights are downloaded."""

    def __init__(
        self,
        path: str,
        key: str = "model.path",
        revision: str | None = None,
        may_be_unreachable: bool = False,
    ) -> None:
        self.path = path
        self.key = key  # the config key that messages name
        self.unchecked: set[str] = set()  # taken as absent, since offline mode forbids asking
        self._revision, self._may_be_unreachable = revision, may_be_unreachable
        self._is_folder = Path(path).is_dir()

    @cached_property
    def commit(self) -> str | None:
        """Of a hub id. Every file comes from this one, even if its branch moves on meanwhile."""
        if self._is_folder:
            return None
        try:
            return Path(hf_hub_download(self.path, "config.json", revision=self._revision)).parent.name
        except _HUB_ERRORS:
            if self._may_be_unreachable:
                return None
            raise self._not_on_the_hub("config.json") from None

    def find(self, name: str) -> Path | None:
        """None if there is no such file. A hub that cannot say so is an error."""
        if self._is_folder:
            file = Path(self.path, name)
            return file if file.is_file() else None
        if not self.commit:
            return None
        try:
            return Path(hf_hub_download(self.path, name, revision=self.commit))
        except _HUB_ERRORS as error:
            if _says_not_found(error) or try_to_load_from_cache(self.path, name, revision=self.commit):
                return None
            if not (is_offline_mode() or self._may_be_unreachable):
                raise BadInput(
                    f"{self.key}: the Hugging Face hub did not say whether {self.path} has a {name}. "
                    "Check the network and try again, or set HF_HUB_OFFLINE=1 to use only the cache."
                ) from None
        self.unchecked.add(name)
        return None

    def require(self, name: str) -> Path:
        if file := self.find(name):
            return file
        if self._is_folder:
            raise BadInput(f"{self.key}: {self.path} has no {name}. Name a whole Hugging Face checkpoint.")
        raise self._not_on_the_hub(name)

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

    def _not_on_the_hub(self, name: str) -> BadInput:
        at = f" at the revision {self._revision}" if self._revision else ""
        return BadInput(
            f"{self.key}: {self.path} is not a folder, and the Hugging Face hub gave no {name} for it{at}. "
            "Check the spelling and the network, or run `hf auth login` for a gated model."
        )


def _says_not_found(error: Exception) -> bool:
    """A mirror may answer 404 without the header by which the hub's client tells a missing file."""
    cause = error.__cause__
    is_plain_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
    return is_plain_404 or isinstance(error, RemoteEntryNotFoundError)
