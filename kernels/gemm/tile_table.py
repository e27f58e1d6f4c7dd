"""tiles.json: tuned tiles by shape, with what they were tuned on.

It takes only the standard library to read, so that it opens inside an engine's environment too.
"""

import json
import reprlib
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Activations, Shape

TABLE_FORMAT = 1
SHIPPED_FOLDER = Path(__file__).with_name("shipped_tiles")


class BadTable(ValueError):
    """Its text follows the file's name in a sentence."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """All that a tile's time depends on, besides its shape."""

    device: str
    torch: str = "unknown"
    triton: str
    kernel: str = "unknown"  # the identity of the kernel that runs the shape
    activations: Activations

    def unlike(self, here: "Origin") -> str:
        return ", ".join(
            f"{name} {value} (here {getattr(here, name)})"
            for name, value in asdict(self).items()
            if value != getattr(here, name)
        )


@dataclass(frozen=True)
class Entry:
    shape: Shape
    tile: Tile
    tuned_with: Origin | None = None  # if not the table's


@dataclass(frozen=True)
class TileTable:
    origin: Origin
    entries: tuple[Entry, ...]

    @classmethod
    def from_json(cls, text: str) -> "TileTable":
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _not_a_table("the file", f"Invalid JSON: {error}") from None
        if not isinstance(stored, dict) or stored.pop("format", None) != TABLE_FORMAT:
            raise _not_a_table("format", f"it should be {TABLE_FORMAT}")
        entries = _decoded(tuple[Entry, ...], stored.pop("entries", None), "entries")
        shapes = [entry.shape for entry in entries]
        if len(set(shapes)) < len(shapes) or any(shape != shape.bucket() for shape in shapes):
            raise BadTable("repeats a shape, or has an M that is not a power of two from 8 up")
        return cls(_decoded(Origin, stored, ""), entries)

    def plain(self) -> dict[str, Any]:
        return {**_encoded(self.origin), "format": TABLE_FORMAT, "entries": list(map(_encoded, self.entries))}


def shipped_tables() -> list[TileTable]:
    return [TileTable.from_json(file.read_text(encoding="utf-8")) for file in SHIPPED_FOLDER.iterdir()]


def _encoded(value: Any) -> Any:
    """Without the fields that hold their default."""
    if not is_dataclass(value):
        return value
    stated = (field.name for field in fields(value) if getattr(value, field.name) != field.default)
    return {name: _encoded(getattr(value, name)) for name in stated}


def _decoded(kind: Any, value: Any, place: str) -> Any:
    """A value of the type `kind`, from JSON's. `place` is its path in the file."""
    options = get_args(kind)
    if get_origin(kind) is UnionType:  # with None
        return None if value is None else _decoded(options[0], value, place)
    if get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_decoded(options[0], item, f"{place}.{index}") for index, item in enumerate(value))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return _decoded_object(kind, value, place)
    if get_origin(kind) is Literal and value in options:
        return value
    if type(value) is kind or (kind, type(value)) == (float, int):
        return kind(value)
    raise _not_a_table(place, f"{reprlib.repr(value)} is not valid there")


def _decoded_object(kind: Any, stored: dict[str, Any], place: str) -> Any:
    prefix = f"{place}." if place else ""
    types = {field.name: field.type for field in fields(kind)}
    required = {field.name for field in fields(kind) if field.default is MISSING}
    if unknown := stored.keys() - types.keys():
        raise _not_a_table(prefix + min(unknown), "there is no such field")
    if missing := required - stored.keys():
        raise _not_a_table(prefix + min(missing), "it is missing")
    return kind(**{name: _decoded(types[name], value, prefix + name) for name, value in stored.items()})


def _not_a_table(place: str, problem: str) -> BadTable:
    return BadTable(f"is not a tile table of format {TABLE_FORMAT} ({place}: {problem})")
