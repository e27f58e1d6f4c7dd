"""Tile timings, which outlive their study: they are keyed by all that a tile's time depends on."""

from dataclasses import asdict, dataclass, fields

from sqlalchemy import ColumnElement, Table, and_, insert, select

from servetune.kernels.gemm.identity import kernel_of
from servetune.kernels.gemm.tile_table import Origin
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Activations, Shape
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import tile_timings, tuned_tiles
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Environment
from servetune.tuner.trials.timings import TunedShape


@dataclass(frozen=True)
class Timings:
    database: Database
    environment: Environment
    activations: Activations
    study: str | None = None

    def origin(self, shape: Shape) -> Origin:
        return self.environment.tile_origin(self.activations, kernel_of(shape))

    def of(self, shape: Shape) -> dict[Tile, float | Failure]:
        """A failure may have been the machine's, so it counts only in the study that met it."""
        rows = self.database.read(select(tile_timings).where(self._at(tile_timings, shape)).order_by("id"))
        return {
            Tile(**row.tile): row.us or Failure(row.failure)
            for row in rows
            if row.us or (self.study and row.study == self.study)
        }

    def add(self, shape: Shape, tile: Tile, outcome: float | Failure) -> None:
        result = {"failure": outcome.reason} if isinstance(outcome, Failure) else {"us": outcome}
        self.database.write(
            insert(tile_timings).values(**self._key(shape), tile=asdict(tile), study=self.study, **result)
        )

    def conclusion(self, shape: Shape) -> TunedShape | None:
        query = select(tuned_tiles).where(self._at(tuned_tiles, shape)).order_by(tuned_tiles.c.id.desc())
        for row in self.database.read(query.limit(1)):
            return TunedShape(shape, Tile(**row.tile), row.tuned_us, row.default_us, row.trials)
        return None

    def conclude(self, found: TunedShape) -> None:
        values = asdict(found)
        del values["shape"]
        self.database.write(insert(tuned_tiles).values(**self._key(found.shape), **values))

    def starting_points(self) -> dict[Shape, Tile]:
        """The latest winner of each shape on this GPU model, under whichever versions."""
        query = select(tuned_tiles).where(tuned_tiles.c.device == self.environment.device).order_by("id")
        return {
            Shape(*(getattr(row, f.name) for f in fields(Shape))): Tile(**row.tile)
            for row in self.database.read(query)
        }

    def _key(self, shape: Shape) -> dict[str, object]:
        return asdict(shape) | asdict(self.origin(shape))

    def _at(self, table: Table, shape: Shape) -> ColumnElement[bool]:
        return and_(*(table.c[name] == value for name, value in self._key(shape).items()))
