"""Our own runtime, in a worker that stays warm between trials and is replaced after a fault."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from servetune.kernels.gemm_tiles import Activations, Shape, Tile
from servetune.runtime.errors import BadInput
from servetune.tuner.backends.base import EngineSpeed, Loaded, Progress, Replay
from servetune.tuner.config import Config, ModelConfig
from servetune.tuner.trial import Environment, Failure, Measurement, RunFailed, Tiles, Trial
from servetune.tuner.worker.process import Worker, WorkerFault


class BuiltinBackend:
    def __init__(self, worker: Worker, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._set_up_calls: list[tuple[str, tuple[object, ...]]] = []

    def claim_device(self, wanted: str) -> Environment:
        return self._set_up("claim_device", wanted)

    def open_model(self, model: ModelConfig) -> bool:
        """Checks the model's config, and says whether its checkpoint is MXFP8."""
        return self._set_up("open_model", model)

    def load(self, config: Config) -> Loaded:
        return self._set_up("load", config)

    def measure(self, trial: Trial, progress: Progress) -> Measurement | Failure:
        return self._attempt("measure", trial, progress=progress)

    def step_ms(self, trial: Trial, progress: Progress) -> dict[int, float] | Failure:
        """The cost of a decode step at each of the trial's graph sizes."""
        return self._attempt("step_ms", trial, progress=progress)

    def decode(self, outputs: list[list[int]]) -> list[str] | None:
        """None if the model has no tokenizer."""
        return self._worker.call("decode", outputs)

    def compile_tiles(self, tiles: Tiles) -> None:
        # If one tile brings the compiler down, it does so again when it is timed, and fails alone.
        self._attempt("compile_tiles", tiles)

    def time_tile(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        return self._attempt("time_tile", shape, tile, activations)

    def mxfp8_shapes(self) -> tuple[tuple[int, int, int], ...]:
        """(N, K, count) of the opened model's GEMMs, if it is quantised."""
        return self._set_up("mxfp8_shapes")

    def replay_gemms(
        self, config: Config, shapes: Sequence[tuple[int, int, int]], tiles: Tiles, progress: Progress
    ) -> Replay | Failure:
        return self._attempt("replay_gemms", config, shapes, tiles, progress=progress)

    def check_engine_bench(self, config: Config) -> None:
        self._set_up("check_engine_bench", config)

    def bench_engine(self, trial: Trial, progress: Progress) -> EngineSpeed | Failure:
        return self._attempt("bench_engine", trial, progress=progress)

    def prepare_training(self, config: Config) -> Loaded:
        self._set_up("prepare_training", config)
        return Loaded()

    def generate_answers(self, progress: Progress) -> dict[str, int] | Failure:
        return self._attempt("generate_answers", progress=progress)

    def train_heads(self, progress: Progress) -> list[dict[str, Any]] | Failure:
        return self._attempt("train_heads", progress=progress)

    def export_head(self, config: Config, folder: Path) -> None:
        self._set_up("export_head", config, folder)

    def _set_up(self, method: str, *arguments: object) -> Any:
        """No deadline, since a download may take any time. A replacement worker gets the same calls."""
        try:
            result = self._worker.call(method, *arguments)
        except WorkerFault as fault:
            raise RunFailed(str(fault)) from None
        self._set_up_calls.append((method, arguments))
        return result

    def _attempt(self, method: str, *arguments: object, progress: Progress | None = None) -> Any:
        if not self._worker.running:
            calls, self._set_up_calls = self._set_up_calls, []
            for earlier, its_arguments in calls:
                self._set_up(earlier, *its_arguments)
        try:
            return self._worker.call(method, *arguments, timeout_s=self._timeout_s, progress=progress)
        except (WorkerFault, BadInput) as fault:  # the user's own config was checked at load
            return Failure(str(fault))
