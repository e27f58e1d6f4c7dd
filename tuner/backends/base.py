"""What every backend offers, and what one reports besides measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from servetune.tuner.config import Config, ModelConfig
from servetune.tuner.trial import Failure, Measurement, Trial

Progress = Callable[[float], object]


@dataclass(frozen=True)
class Loaded:
    """A backend's model, and what can be tuned on it."""

    mxfp8_gemms: tuple[tuple[int, int, int], ...] = ()  # (N, K, count) in one step
    triton_obstacle: str | None = None  # why tiles cannot run
    prompts_digest: str = ""
    index: int = 0  # among the configs that the backend has loaded
    stored_mxfp8: bool = False
    notes: tuple[str, ...] = ()  # on its workload, and on what it cannot do

    @property
    def mxfp8_weights(self) -> set[tuple[int, int]]:
        return {(n, k) for n, k, _ in self.mxfp8_gemms}


class Backend(Protocol):
    def stop(self) -> None: ...

    def lock_gpus(self, config: Config) -> None:
        """Waits until no other job uses them."""

    def open_model(self, model: ModelConfig) -> bool:
        """Checks the model's config, and says whether its checkpoint is MXFP8."""

    def load(self, config: Config) -> Loaded:
        """Raises BadInput for whatever would keep this config from running."""

    def cannot_vary(self, first: Config, other: Config) -> str | None:
        """Why a change from one config to the other cannot be tried here."""

    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = ...
    ) -> Measurement | Failure: ...

    def texts(self, measurement: Measurement) -> Sequence[str | None]: ...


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
