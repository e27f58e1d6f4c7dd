"""What is timed besides a workload: graph sizes, tiles and the benchmarks."""

from dataclasses import dataclass

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape


@dataclass(frozen=True)
class SizeCost:
    """Of one decode graph. A list takes its graphs' own bytes, and the pool of its largest."""

    step_ms: float
    own_bytes: int = 0
    pool_bytes: int = 0
    capture_s: float = 0.0


@dataclass(frozen=True)
class TunedShape:
    shape: Shape
    tile: Tile
    tuned_us: float
    default_us: float
    trials: int


@dataclass(frozen=True)
class Replay:
    """`bench gemm`'s figures, by M and then by contender."""

    milliseconds: dict[int, dict[str, float]]
    relative_error: dict[int, dict[str, float]]
    why_no_marlin: str | None  # why Marlin did not run, although vLLM is installed


@dataclass(frozen=True)
class GroupedSpeed:
    """`bench gemm`'s figures for one launch of the grouped kernel."""

    shape: Shape
    tuned_us: float
    default_us: float
    peer_us: float  # torch's grouped GEMM in bf16; for a linear layer, the native path
    read_bytes: float  # of the active experts' weights


@dataclass(frozen=True)
class EngineSpeed:
    """`bench engine`'s figures for one quantisation."""

    decode_ms: dict[int, float]  # by batch
    mixed_tok_s: float
    weight_bytes: int | None  # as allocated on a GPU
    ready_s: float
    by_case: dict[str, float]
