"""Our own runtime, in a worker that stays warm between trials and is replaced after a fault."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from servetune.kernels.gemm.tiles import Activations, Quantization, Shape, Tile
from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import EngineSpeed, Gemms, GroupedSpeed, Loaded, Progress, Replay
from servetune.tuner.base.console import say
from servetune.tuner.config.schema import Config, ModelConfig
from servetune.tuner.processes.worker import Worker, WorkerFault, WorkerGone, WorkerHandle, WorkerLost
from servetune.tuner.trials.trial import Environment, Failure, Measurement, RunFailed, SizeCost, Tiles, Trial

_MOST_LOSSES = 3


class BuiltinBackend:
    def __init__(self, worker: WorkerHandle, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._set_up_steps: list[Callable[[], object]] = []

    def stop(self) -> None:
        self._worker.close()

    def claim_device(self, wanted: str) -> Environment:
        first: list[Environment] = []

        def claim() -> Environment:
            first.append(found := self._worker.call("claim_device", wanted))
            if found != first[0]:
                raise WorkerGone(
                    f"a worker on {first[0].device} was replaced by an unlike one, on {found.device}"
                )
            return found

        return self._set_up_by(claim)

    def lock_gpus(self, config: Config) -> None:
        def lock() -> None:
            ids = self._worker.call("gpu_ids")
            self._worker.lock_gpus([gpu for index, gpu in enumerate(ids) if index in config.gpus])

        if config.device == "cuda":
            self._set_up_by(lock)

    def open_model(self, model: ModelConfig) -> Quantization:
        return self._set_up("open_model", model)

    def load(self, config: Config) -> Loaded:
        self.lock_gpus(config)
        return self._set_up("load", config)

    def cannot_vary(self, first: Config, other: Config) -> str | None:
        return None

    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = math.inf
    ) -> Measurement | Failure:
        return self._attempt("measure", trial, give_up_after_s, progress=progress)

    def size_costs(self, trial: Trial, progress: Progress) -> dict[int, SizeCost] | Failure:
        """Of each of the trial's graph sizes."""
        return self._attempt("size_costs", trial, progress=progress)

    def texts(self, measurement: Measurement) -> Sequence[str | None]:
        outputs = [request.output_token_ids for request in measurement.requests]
        texts = self._set_up_by(partial(self._worker.call, "decode", outputs), again=False)
        return texts or [None] * len(outputs)

    def copy_bandwidth(self) -> float | Failure:
        """In GB/s, reads and writes together."""
        return self._attempt("copy_bandwidth")

    def compile_tiles(self, tiles: Tiles) -> None:
        # If one tile brings the compiler down, it does so again when it is timed, and fails alone.
        self._attempt("compile_tiles", tiles)

    def time_tile(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        return self._attempt("time_tile", shape, tile, activations)

    def gemms(self, config: Config) -> Gemms:
        """Of one rank of the opened model, which is not loaded."""
        return self._set_up("gemms", config)

    def bench_grouped(
        self, shape: Shape, tile: Tile | None, activations: Activations
    ) -> GroupedSpeed | Failure:
        return self._attempt("bench_grouped", shape, tile, activations)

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
        return self._set_up_by(partial(self._worker.call, method, *arguments))

    def _set_up_by(self, step: Callable[[], Any], again: bool = True) -> Any:
        """No deadline, since a download may take any time. A replacement worker takes the step `again`."""
        try:
            result = self._on_a_ready_worker(step)
        except WorkerFault as fault:
            raise RunFailed(str(fault)) from None
        self._set_up_steps += [step] * again
        return result

    def _attempt(self, method: str, *arguments: object, progress: Progress | None = None) -> Any:
        def call() -> Any:
            try:
                return self._worker.call(method, *arguments, timeout_s=self._timeout_s, progress=progress)
            except (WorkerFault, BadInput) as fault:  # the user's own config was checked at load
                return Failure(str(fault))

        return self._set_up_by(call, again=False)

    def _on_a_ready_worker(self, work: Callable[[], Any]) -> Any:
        for _ in range(_MOST_LOSSES):
            try:
                if not self._worker.running:
                    for step in self._set_up_steps:
                        step()
                return work()
            except WorkerLost as lost:
                cause = str(lost)
                say("A worker was lost. Its work goes to a new one.", "yellow")
        raise WorkerGone(f"a worker was lost {_MOST_LOSSES} times in a row: {cause}")


def expand_head(config: Config, folder: Path) -> None:
    """Writes a compact head in full. That takes the target's weights, and no GPU."""
    unquantized = config.changed({"device": "cpu", "model.dtype": "bfloat16", "model.quantization": "none"})
    with closing(Worker(config.kernel_cache)) as worker:
        backend = BuiltinBackend(worker, config.worker.timeout_s)
        backend.open_model(unquantized.model)
        backend.export_head(unquantized, folder)
