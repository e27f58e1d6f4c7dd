"""GEMM tiles: which shapes need one, and the tiles of one shape."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from servetune.kernels.gemm_tiles import Shape, Tile


def shapes_to_tune(weights: Iterable[tuple[int, int]], rows: Collection[int]) -> list[Shape]:
    """One shape for each tile-table bucket, at the largest of the `rows` that fall in it."""
    return sorted(
        {Shape(m, n, k).bucket(): Shape(m, n, k) for n, k in weights for m in sorted(rows)}.values()
    )


@dataclass(frozen=True)
class TileSpace:
    legal: Sequence[Tile]

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        return {f.name: sorted({getattr(tile, f.name) for tile in self.legal}) for f in fields(Tile)}

    def point(self, tile: Tile) -> dict[str, Any] | None:
        return asdict(tile) if tile in self.legal else None

    def nearest(self, point: Mapping[str, Any], tried: Collection[Tile]) -> Tile | None:
        """The untried legal tile that is closest to `point`, so that no trial goes to an illegal one."""

        def distance(tile: Tile) -> float:
            ratios = (getattr(tile, name) / value for name, value in point.items() if name != "design")
            return 100 * (tile.design != point["design"]) + sum(abs(math.log2(ratio)) for ratio in ratios)

        return min((tile for tile in self.legal if tile not in tried), key=distance, default=None)
