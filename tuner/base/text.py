"""Keys and values as they stand on a command line, and in messages."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError


def as_typed(value: object) -> str:
    """A value as it stands after the `=` of an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def quoted(text: str) -> str:
    """Backslashes are special only before a quote, the closing one included."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and "\\'"), text) + "'"


def literal(text: str) -> str:
    """Escapes what OmegaConf would read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def suggestion(typed: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(typed, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_problem(error: ValidationError) -> str:
    """Where a stored file departs from its format, and how."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
