"""What a search needs from the thing that it measures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from servetune.kernels.gemm_tiles import Activations, Shape, Tile
from servetune.tuner.trial import Failure, Measurement, Tiles, Trial

Progress = Callable[[float], object]


@dataclass(frozen=True)
class Loaded:
    """A backend's model, and what can be tuned on it."""

    mxfp8_weights: tuple[tuple[int, int], ...] = ()  # (N, K)
    triton_obstacle: str | None = None  # why tiles cannot run
    prompts_digest: str = ""


@dataclass(frozen=True)
class Replay:
    """`bench gemm`'s figures, by M and then by contender."""

    milliseconds: dict[int, dict[str, float]]
    relative_error: dict[int, dict[str, float]]


class Backend(Protocol):
    def measure(self, trial: Trial, progress: Progress) -> Measurement | Failure: ...


class TileTimer(Protocol):
    def compile_tiles(self, tiles: Tiles) -> None: ...

    def time_tile(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        """Microseconds, for a tile whose result is right."""
