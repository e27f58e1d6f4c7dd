"""tiles.json: tuned tiles by shape, with what they were tuned on."""

from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from servetune.kernels.gemm_rules import objection
from servetune.kernels.gemm_tiles import Activations, Shape, Tile
from servetune.runtime.errors import BadInput
from servetune.tuner.config import Frozen, GemmConfig, first_problem
from servetune.tuner.prompt_files import read_text
from servetune.tuner.trial import Environment, Tiles

SHIPPED_FOLDER = files("servetune.tuner").joinpath("data", "tiles")


class Entry(Frozen):
    shape: Shape
    tile: Tile


class TileTable(Frozen):
    format: Literal[1]
    device: str
    triton: str
    activations: Activations
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, tiles: Tiles, activations: Activations, environment: Environment) -> "TileTable":
        return cls(
            format=1,
            device=environment.device,
            triton=environment.versions["triton"],
            activations=activations,
            entries=tuple(Entry(shape=shape, tile=tile) for shape, tile in tiles),
        )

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

    def usable(self, activations: Activations, environment: Environment) -> tuple[Tiles, list[str]]:
        """The tiles that can run here, and what the user should know about the table."""
        if environment.gpu is None:
            return (), ["gemm.tiles is not used: tiles apply only on a GPU."]
        notes = []
        here = (environment.device, environment.versions["triton"], activations)
        if (self.device, self.triton, self.activations) != here:
            notes.append(
                f"gemm.tiles was not tuned here, but on {self.device} with Triton {self.triton} "
                f"and {self.activations} activations."
            )
        tiles = []
        for entry in self.entries:
            if reason := objection(entry.tile, entry.shape, activations, environment.gpu):
                notes.append(f"{entry.shape} runs on its default tile, since {reason}.")
            else:
                tiles.append((entry.shape, entry.tile))
        return tuple(tiles), notes


class TileSource:
    """What gemm.tiles names. A user's table is read at once, so that a bad one is refused before any work."""

    def __init__(self, gemm: GemmConfig) -> None:
        self._gemm = gemm
        self._table = TileTable.read(gemm.tiles) if isinstance(gemm.tiles, Path) else None

    def usable(
        self, weights: Collection[tuple[int, int]], environment: Environment
    ) -> tuple[Tiles, list[str]]:
        """`weights` holds the (N, K) that will run."""
        table = _shipped_table(weights, environment) if self._gemm.tiles == "shipped" else self._table
        return table.usable(self._gemm.activations, environment) if table else ((), [])


def shipped_tables() -> list[TileTable]:
    return [TileTable.model_validate_json(file.read_bytes()) for file in SHIPPED_FOLDER.iterdir()]


def _shipped_table(weights: Collection[tuple[int, int]], environment: Environment) -> TileTable | None:
    for table in shipped_tables():
        entries = tuple(entry for entry in table.entries if (entry.shape.n, entry.shape.k) in weights)
        if entries and table.device == environment.device:
            return table.model_copy(update={"entries": entries})
    return None
