"""What a worker offers. They are declared here, so that the tuner can call them without importing torch.

Each call brings all that it needs, and may come first. What a worker keeps between calls only saves time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from servetune.kernels.gemm.tiles import Tile, Tiles
from servetune.kernels.shapes.gemm import Activations, Shape
from servetune.runtime.base.notices import Notice
from servetune.runtime.server.settings import ServerSettings
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.evals import Eval
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.results.benchmarks import TrainedHead, TrainingStretch
from servetune.tuner.trials.timings import EngineSpeed, GroupedSpeed, Replay, SizeCost
from servetune.tuner.trials.trial import Checkpoint, Gemms, Loaded, Trial


class DeviceService(ABC):
    @abstractmethod
    def claim(self, wanted: str) -> Environment:
        """`wanted` is auto, cpu or cuda."""

    @abstractmethod
    def gpu_ids(self) -> list[str]:
        """Of the visible GPUs, in order. They are the same whatever CUDA_VISIBLE_DEVICES says."""


class TextService(ABC):
    @abstractmethod
    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        """It checks the model's config, and reads no weights."""

    @abstractmethod
    def head_commit(self, draft: DraftConfig) -> str | None:
        """None unless draft.path is a hub id."""

    @abstractmethod
    def conversations(self, config: Config) -> tuple[list[Conversation], tuple[Notice, ...]]:
        """The workload's requests, and notes on them."""

    @abstractmethod
    def own_eval(self, config: Config) -> Eval | None:
        """That of probes.eval."""

    @abstractmethod
    def encode(self, model: ModelConfig, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, model: ModelConfig, outputs: list[list[int]]) -> list[str] | None:
        """None if the model has no tokenizer."""


class ServingService(ABC):
    @abstractmethod
    def load(self, config: Config) -> Loaded:
        """Raises BadInput for whatever would keep this config from running."""

    @abstractmethod
    def measure(self, trial: Trial, give_up_after_s: float) -> Measurement | Failure: ...

    @abstractmethod
    def size_costs(self, trial: Trial) -> dict[int, SizeCost]:
        """Of each of the trial's graph sizes."""


class EngineService(ABC):
    @abstractmethod
    def context(self, config: Config) -> tuple[int, list[Notice]]:
        """The most tokens that a server's request may have."""

    @abstractmethod
    def serve(self, config: Config, context: int, tiles: Tiles) -> None:
        """Takes a socket to the front, sends ("ready", notices), and serves until the front goes."""


class FrontService(ABC):
    @abstractmethod
    def serve(self, model: ModelConfig, settings: ServerSettings) -> str | None:
        """Takes the listening socket and one to the engine, and sends ("ready", notices) once it answers.

        Any message then makes it drain. It returns why requests were lost, if any were.
        """


class TileService(ABC):
    @abstractmethod
    def gemms(self, config: Config) -> Gemms:
        """Of one rank of the model, which is not loaded."""

    @abstractmethod
    def compile(self, tiles: Tiles) -> None:
        """Many at once, which is faster than one at each timing."""

    @abstractmethod
    def time(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        """In microseconds, once its result has been checked."""

    @abstractmethod
    def copy_bandwidth(self) -> float:
        """In GB/s, reads and writes together."""

    @abstractmethod
    def bench_grouped(self, shape: Shape, tile: Tile | None, activations: Activations) -> GroupedSpeed: ...

    @abstractmethod
    def replay(self, config: Config, shapes: Sequence[tuple[int, int, int]], tiles: Tiles) -> Replay:
        """`shapes` holds N, K and a count."""


class EngineBenchService(ABC):
    @abstractmethod
    def check(self, config: Config) -> None: ...

    @abstractmethod
    def run(self, trial: Trial) -> EngineSpeed: ...


class TrainingService(ABC):
    @abstractmethod
    def prepare(self, config: Config) -> Loaded:
        """Reads the prompts and loads the target."""

    @abstractmethod
    def open_folder(self, folder: Path) -> bool:
        """That of a training's checkpoints. Returns whether it was there already."""

    @abstractmethod
    def write_held_out(self, config: Config, folder: Path) -> tuple[Path, int]:
        """The prompts that it does not train on, as a workload's file, and how many they are."""

    @abstractmethod
    def generate_answers(self, config: Config, folder: Path) -> dict[str, int]:
        """Returns how many answers and tokens there are to train on. `folder` keeps what is done."""

    @abstractmethod
    def train(self, config: Config, folder: Path) -> TrainingStretch:
        """Up to its next checkpoint."""

    @abstractmethod
    def save_heads(self, config: Config, folder: Path) -> list[TrainedHead]: ...

    @abstractmethod
    def copy_out(
        self, config: Config, folder: Path, heads: list[TrainedHead]
    ) -> tuple[list[TrainedHead], list[Path]]:
        """The heads and the held-out prompts, to the run's folder."""

    @abstractmethod
    def remove_folder(self, folder: Path) -> None: ...

    @abstractmethod
    def expand_head(self, config: Config, folder: Path) -> None:
        """Writes a compact head in full."""
