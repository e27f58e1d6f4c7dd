"""A config as the user gave it, with `auto` and the credentials of its URLs still in it."""

import copy
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import flatten
from servetune.tuner.config.auto import settle
from servetune.tuner.config.capabilities import Offered
from servetune.tuner.config.schema import Config
from servetune.tuner.config.tree import Tree

# An engine's stock defaults leave these out.
OF_OUR_SCHEDULER = ("engine.", "graphs.", "kv.page", "kv.memory_fraction", "arm.")


class GivenConfig:
    def __init__(self, values: Mapping[str, Any], offered: Offered) -> None:
        """Raises BadInput for all that can be refused before a device or a checkpoint is opened."""
        self._values, self._offered = values, offered
        # As it would be on a CPU, with an unquantised checkpoint. It serves the checks that come before any
        # work, and the commands that measure nothing.
        self.provisional = self.settled("cpu", "none")
        backend = self.provisional.backend
        self.capabilities = offered.backends[backend.name](bool(backend.url))
        if backend.base == "stock" and (unused := self.changed_keys(OF_OUR_SCHEDULER)):
            raise BadInput(
                f"{unused[0]} has no effect with backend.base=stock. Set the engine's own flag in "
                "backend.args, or use backend.base=export."
            )

    @property
    def shortlisted_on(self) -> str | None:
        """The backend that `tune` searches on, if that is not the one that confirms."""
        return self.capabilities.shortlisted_on if self.provisional.search.where == "shortlist" else None

    def settled(self, device: str, stored_as: str) -> Config:
        """The config that runs, on this device and a checkpoint that is stored so."""
        return settle(self._values, self._offered, device, stored_as)

    def as_given(self, key: str) -> Any:
        return Tree(self._values).get(key)

    def keys_at_their_default(self) -> frozenset[str]:
        return frozenset(key for key, value in default_values().items() if self.as_given(key) == value)

    def changed_keys(self, prefixes: tuple[str, ...]) -> list[str]:
        """Those that start so, and are not at their default."""
        return [
            key
            for key, value in default_values().items()
            if key.startswith(prefixes) and self.as_given(key) != value
        ]

    def changed(self, changes: Mapping[str, Any]) -> "GivenConfig":
        tree = Tree(copy.deepcopy(self._values))
        for key, value in changes.items():
            tree.set(key, value)
        return GivenConfig(tree.values, self._offered)


@cache
def default_values() -> dict[str, Any]:
    return flatten(yaml.safe_load(files("servetune.conf").joinpath("base.yaml").read_bytes()))
