"""What every backend offers, and what one reports besides measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from servetune.kernels.gemm.tiles import Quantization, Shape
from servetune.tuner.config.schema import Config, ModelConfig
from servetune.tuner.trials.trial import Failure, Measurement, Trial

Progress = Callable[[float], object]
Gemms = tuple[tuple[Shape, int], ...]  # those that take a tile, at M=1, with their counts in one step


@dataclass(frozen=True)
class Loaded:
    """A backend's model, and what can be tuned on it."""

    gemms: Gemms = ()
    triton_obstacle: str | None = None  # why tiles cannot run
    prompts_digest: str = ""
    index: int = 0  # among the configs that the backend has loaded
    stored_as: Quantization = "none"
    model_type: str | None = None  # as in its config.json
    notes: tuple[str, ...] = ()  # on its workload, and on what it cannot do

    @property
    def weights(self) -> set[Shape]:
        return {shape for shape, _ in self.gemms}


class Backend(Protocol):
    def stop(self) -> None: ...

    def lock_gpus(self, config: Config) -> None:
        """Waits until no other job uses them."""

    def open_model(self, model: ModelConfig) -> Quantization:
        """Checks the model's config, and says how its checkpoint is stored."""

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
