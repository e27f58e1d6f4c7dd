"""A config's values before they are validated, when a section may be missing or be no section at all."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tree:
    values: Any

    def get(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        holder = self.values.get(section) if section else self.values
        return holder.get(name) if isinstance(holder, dict) else None

    def set(self, key: str, value: Any) -> None:
        section, _, name = key.rpartition(".")
        (self.values[section] if section else self.values)[name] = value

    def is_auto(self, key: str) -> bool:
        return bool(self.get(key) == "auto")

    def fill(self, key: str, value: Any) -> None:
        """Sets a key that says `auto`."""
        if self.is_auto(key):
            self.set(key, value)
