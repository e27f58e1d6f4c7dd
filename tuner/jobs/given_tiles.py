"""tiles.json: tuned tiles by shape, with what they were tuned on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from servetune.kernels.gemm.rules import objection
from servetune.kernels.gemm.tiles import Activations, Shape, Tile
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import read_text
from servetune.tuner.config.schema import Frozen, GemmConfig
from servetune.tuner.config.validation import first_problem
from servetune.tuner.trials.trial import Environment, Tiles

SHIPPED_FOLDER = files("servetune.kernels.gemm").joinpath("shipped_tiles")


class Origin(Frozen):
    """All that a tile's time depends on, besides its shape."""

    device: str
    torch: str = "unknown"
    triton: str
    kernel: str = "unknown"  # a digest of the GEMM's source
    activations: Activations

    @classmethod
    def of(cls, environment: Environment, activations: Activations) -> "Origin":
        torch, triton, kernel = (environment.versions[name] for name in ("torch", "triton", "gemm_kernel"))
        return cls(
            device=environment.device, torch=torch, triton=triton, kernel=kernel, activations=activations
        )

    def unlike(self, here: "Origin") -> str:
        return ", ".join(
            f"{name} {value} (here {getattr(here, name)})"
            for name, value in self
            if value != getattr(here, name)
        )


class Entry(Frozen):
    shape: Shape
    tile: Tile
    tuned_with: Origin | None = None  # if not the table's


@dataclass(frozen=True)
class GivenTiles:
    tiles: Tiles = ()
    foreign: Mapping[Shape, Origin] = field(default_factory=dict)  # those that were not tuned here
    notes: Sequence[str] = ()


class TileTable(Origin):
    format: Literal[1]
    entries: tuple[Entry, ...]

    @classmethod
    def holding(cls, tiles: Tiles, here: Origin, foreign: Mapping[Shape, Origin]) -> "TileTable":
        entries = tuple(Entry(shape=shape, tile=tile, tuned_with=foreign.get(shape)) for shape, tile in tiles)
        return cls(format=1, entries=entries, **here.model_dump())

    @classmethod
    def read(cls, path: Path) -> "TileTable":
        try:
            table = cls.model_validate_json(read_text(path, "gemm.tiles"), strict=True)
        except ValidationError as error:
            cause = f"is not a tile table of format 1 ({first_problem(error)})"
        else:
            shapes = [entry.shape for entry in table.entries]
            if len(set(shapes)) == len(shapes) and all(shape == shape.bucket() for shape in shapes):
                return table
            cause = "repeats a shape, or has an M that is not a power of two from 8 up"
        raise BadInput(f"gemm.tiles: {path} {cause}. Name a tiles.json from `tune`, or use gemm.tiles=null.")

    def usable(self, activations: Activations, environment: Environment) -> GivenTiles:
        """The tiles that can run here, and what the user should know about the table."""
        if environment.gpu is None:
            return GivenTiles(notes=["gemm.tiles is not used: tiles apply only to our own runtime on a GPU."])
        here, own = (
            Origin.of(environment, activations),
            Origin(**self.model_dump(exclude={"format", "entries"})),
        )
        tiles, foreign, notes = {}, {}, []
        for entry in self.entries:
            if reason := objection(entry.tile, entry.shape, activations, environment.gpu):
                notes.append(f"{entry.shape} runs on its default tile, since {reason}.")
                continue
            tiles[entry.shape] = entry.tile
            if (origin := entry.tuned_with or own) != here:
                foreign[entry.shape] = origin
        notes += [
            f"{count} tiles of gemm.tiles were not tuned here, but with {origin.unlike(here)}. "
            "Each is checked before it serves."
            for origin, count in Counter(foreign.values()).items()
        ]
        return GivenTiles(tuple(sorted(tiles.items())), foreign, notes)


class TileSource:
    """What gemm.tiles names. A user's table is read at once, so that a bad one is refused before any work."""

    def __init__(self, gemm: GemmConfig) -> None:
        self._gemm = gemm
        self._table = TileTable.read(gemm.tiles) if isinstance(gemm.tiles, Path) else None

    def usable(self, weights: Collection[Shape], environment: Environment) -> GivenTiles:
        """`weights` holds the shapes that will run, at M=1."""
        table = _shipped_table(weights, environment) if self._gemm.tiles == "shipped" else self._table
        return table.usable(self._gemm.activations, environment) if table else GivenTiles()


def shipped_tables() -> list[TileTable]:
    return [TileTable.model_validate_json(file.read_bytes()) for file in SHIPPED_FOLDER.iterdir()]


def _shipped_table(weights: Collection[Shape], environment: Environment) -> TileTable | None:
    for table in shipped_tables():
        entries = tuple(entry for entry in table.entries if entry.shape.at(1) in weights)
        if entries and table.device == environment.device:
            return table.model_copy(update={"entries": entries})
    return None
