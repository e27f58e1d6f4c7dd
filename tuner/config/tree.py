"""A config's values before they are validated, when a section may be missing or be no section at all."""

from dataclasses import dataclass
from typing import Any

# Sections whose keys the user chooses.
ENGINE_SECTIONS = ("backend.args.", "backend.env.")
OPEN_SECTIONS = (*ENGINE_SECTIONS, "search.space.")


@dataclass(frozen=True)
class Tree:
    values: Any

    def get(self, key: str) -> Any:
        found = self.values
        for name in key.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found

    def set(self, key: str, value: Any) -> None:
        *sections, name = key.split(".")
        holder = self.values
        for section in sections:
            if not isinstance(holder.get(section), dict):
                holder[section] = {}
            holder = holder[section]
        holder[name] = value

    def is_auto(self, key: str) -> bool:
        return bool(self.get(key) == "auto")

    def fill(self, key: str, value: Any) -> None:
        """Sets a key that says `auto`."""
        if self.is_auto(key):
            self.set(key, value)
