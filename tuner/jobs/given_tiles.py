"""The tiles that gemm.tiles names: which of them can run here, and which were tuned elsewhere."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from servetune.kernels.gemm.identity import kernel_of
from servetune.kernels.gemm.rules import why_illegal
from servetune.kernels.gemm.tile_table import BadTable, Entry, Origin, TileTable, shipped_tables
from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Activations, Shape
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.base.files import read_text
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.measurement import Environment


@dataclass(frozen=True)
class GivenTiles:
    tiles: Tiles = ()
    foreign: Mapping[Shape, Origin] = field(default_factory=dict)  # those that were not tuned here
    notes: Sequence[Notice] = ()


class TileSource:
    """A user's table is read at once, so that a bad one is refused before any work."""

    def __init__(self, config: Config) -> None:
        self._gemm = gemm = config.gemm
        self._backend = config.backend
        self._table = read_tile_table(gemm.tiles) if isinstance(gemm.tiles, Path) else None

    def usable(self, weights: Collection[Shape], environment: Environment) -> GivenTiles:
        """`weights` holds the shapes that will run, at M=1."""
        starts_our_server = environment.backend == "servetune" and not self._backend.url
        if self._backend.uses_our_gemm or starts_our_server:  # that reads the file itself
            return GivenTiles()
        table = _shipped_table(weights, environment) if self._gemm.tiles == "shipped" else self._table
        return usable_tiles(table, self._gemm.activations, environment) if table else GivenTiles()


def read_tile_table(path: Path) -> TileTable:
    try:
        return TileTable.from_json(read_text(path, "gemm.tiles"))
    except BadTable as error:
        raise BadInput(
            f"gemm.tiles: {path} {error}. Name a tiles.json from `tune`, or use gemm.tiles=null."
        ) from None


def usable_tiles(table: TileTable, activations: Activations, environment: Environment) -> GivenTiles:
    """The tiles that can run here, and what the user should know about the table."""
    if environment.gpu is None:
        return GivenTiles(
            notes=[
                RunWarning(
                    "tiles_unused", "gemm.tiles is not used: tiles apply only to our own runtime on a GPU."
                )
            ]
        )
    tiles, foreign, differences = {}, {}, Counter[str]()
    notes: list[Notice] = []
    for entry in table.entries:
        if reason := why_illegal(entry.tile, entry.shape, activations, environment.gpu):
            notes.append(
                RunWarning("tiles_unused", f"{entry.shape} runs on its default tile, since {reason}.")
            )
            continue
        tiles[entry.shape] = entry.tile
        origin = entry.tuned_with or table.origin
        here = environment.tile_origin(activations, kernel_of(entry.shape))
        if origin != here:
            foreign[entry.shape] = origin
            differences[origin.unlike(here)] += 1
    notes += [
        f"{count} tiles of gemm.tiles were not tuned here, but with {difference}. "
        "Each is checked before it serves."
        for difference, count in differences.items()
    ]
    return GivenTiles(tuple(sorted(tiles.items())), foreign, notes)


def table_of(
    tiles: Tiles, activations: Activations, environment: Environment, foreign: Mapping[Shape, Origin]
) -> TileTable:
    """All were tuned here, but those in `foreign`."""
    common, entries = environment.tile_origin(activations), []
    for shape, tile in tiles:
        origin = foreign.get(shape) or environment.tile_origin(activations, kernel_of(shape))
        entries.append(Entry(shape, tile, None if origin == common else origin))
    return TileTable(common, tuple(entries))


def _shipped_table(weights: Collection[Shape], environment: Environment) -> TileTable | None:
    for table in shipped_tables():
        entries = tuple(entry for entry in table.entries if entry.shape.at(1) in weights)
        if entries and table.origin.device == environment.device:
            return replace(table, entries=entries)
    return None
