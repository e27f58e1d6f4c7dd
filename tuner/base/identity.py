"""What keys a stored thing: a digest of its values, and never of text that is written for people."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

_ENCODING = 1


def identity(values: object) -> str:
    """The order of a mapping's keys has no part in it, nor has a dataclass's field that holds its default.

    So a field that a later release adds, left at its default, changes no identity.
    """
    return digest([_ENCODING, _canonical(values)])


def digest(content: object) -> str:
    """Of JSON values, just as they are. References hold such digests of token ids."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _canonical(value: object) -> object:
    if is_dataclass(value):
        held = {field: getattr(value, field.name) for field in fields(value)}
        value = {field.name: item for field, item in held.items() if item != field.default}
    match value:
        case Mapping():
            return {key: _canonical(value[key]) for key in sorted(value)}
        case list() | tuple():
            return [_canonical(item) for item in value]
        case float() if value.is_integer():
            return int(value)
    return value
