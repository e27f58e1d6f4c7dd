"""What a backend reports, besides measurements."""

from collections.abc import Callable
from dataclasses import dataclass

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
