"""What a backend reports, besides measurements."""

from collections.abc import Callable
from dataclasses import dataclass

Progress = Callable[[float], object]


@dataclass(frozen=True)
class Loaded:
    """A backend's model, and what can be tuned on it."""

    mxfp8_gemms: tuple[tuple[int, int, int], ...] = ()  # (N, K, count) in one step
    triton_obstacle: str | None = None  # why tiles cannot run
    prompts_digest: str = ""
    index: int = 0  # among the configs that the backend has loaded

    @property
    def mxfp8_weights(self) -> set[tuple[int, int]]:
        return {(n, k) for n, k, _ in self.mxfp8_gemms}


@dataclass(frozen=True)
class Replay:
    """`bench gemm`'s figures, by M and then by contender."""

    milliseconds: dict[int, dict[str, float]]
    relative_error: dict[int, dict[str, float]]
    marlin_obstacle: str | None  # why Marlin did not run, although vLLM is installed


@dataclass(frozen=True)
class EngineSpeed:
    """`bench engine`'s figures for one quantisation."""

    decode_ms: dict[int, float]  # by batch
    mixed_tok_s: float
    weight_bytes: int | None  # as allocated on a GPU
    ready_s: float
