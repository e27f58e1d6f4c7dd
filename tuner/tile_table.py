"""tiles.json: tuned tiles by shape, with what they were tuned on."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from servetune.kernels.gemm_tiles import Activations, Shape, Tile, objection
from servetune.runtime.errors import BadInput
from servetune.tuner.config import Frozen, first_problem
from servetune.tuner.prompt_files import read_text
from servetune.tuner.trial import Environment, Tiles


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
