"""What a worker offers. `BuiltinBackend` calls these methods by name."""

import platform
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from triton.errors import TritonError

import servetune
from servetune.kernels.gemm import describe_gpu, precompile
from servetune.kernels.gemm_replay import GemmReplay
from servetune.kernels.gemm_tiles import Activations, Shape, Tile
from servetune.kernels.gemm_trial import GemmTrial, WrongResult
from servetune.runtime.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.tuner.backends.base import Loaded, Replay
from servetune.tuner.config import Config, ModelConfig
from servetune.tuner.trial import Environment, Failure, Measurement, Tiles, Trial
from servetune.tuner.worker.engines import Engines
from servetune.tuner.worker.handoff import ContextRole
from servetune.tuner.worker.head_training import HeadTraining
from servetune.tuner.worker.loop import Report
from servetune.tuner.worker.serving import Serving


class Host:
    _environment: Environment
    _source: ModelSource
    _serving: Serving
    _context_role: ContextRole
    _training: HeadTraining

    def __init__(self, report: Report, connection: Connection) -> None:
        self._report, self._connection = report, connection
        self._gemm_trials: dict[tuple[Shape, Activations], GemmTrial] = {}

    def claim_device(self, wanted: str) -> Environment:
        on_gpu = wanted != "cpu" and torch.cuda.is_available()
        if wanted == "cuda" and not on_gpu:
            raise BadInput(f"device: torch {torch.__version__} finds no CUDA GPU. Use device=cpu.")
        gpu = describe_gpu(torch.device("cuda")) if on_gpu else None
        if gpu and gpu.capability < 80:
            raise BadInput(f"device: {gpu.name} is older than compute capability 8.0. Use device=cpu.")
        versions = {"servetune": servetune.__version__, "python": platform.python_version()}
        versions |= {"torch": str(torch.__version__)} | {n: version(n) for n in ("triton", "transformers")}
        name = gpu.name if gpu else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
        self._environment = Environment("builtin", "cuda" if gpu else "cpu", name, gpu, versions)
        return self._environment

    def open_model(self, model: ModelConfig) -> bool:
        self._source = ModelSource(model.path, model.random_weights)
        return self._source.stored_mxfp8

    def load(self, config: Config) -> Loaded:
        self._serving = Serving(config, self._source, self._environment, self._report)
        return self._serving.describe()

    def measure(self, trial: Trial) -> Measurement:
        self._gemm_trials.clear()
        return self._serving.measure(trial)

    def step_ms(self, trial: Trial) -> dict[int, float]:
        self._gemm_trials.clear()
        return self._serving.step_ms(trial)

    def load_context_role(self, config: Config) -> None:
        self._context_role = ContextRole(config)

    def open_context_role(self, trial: Trial, longest_prompt: int) -> Any:
        return self._context_role.open(trial, longest_prompt)

    def serve_context_role(self, rendezvous: str) -> None:
        self._context_role.serve(self._connection, rendezvous)

    def prepare_training(self, config: Config) -> None:
        self._training = HeadTraining(config, self._source, self._report)

    def generate_answers(self) -> dict[str, int]:
        return self._training.generate_answers()

    def train_heads(self) -> list[dict[str, Any]]:
        return self._training.train()

    def export_head(self, config: Config, folder: Path) -> None:
        head = Engines(config, self._source).head(config.draft)
        if not (head and head.config.compact):
            raise BadInput("draft: only a compact head needs exporting. Name one, such as draft=gqa.")
        head.export(folder)

    def decode(self, outputs: list[list[int]]) -> list[str] | None:
        tokenizer = self._source.tokenizer
        return None if tokenizer is None else tokenizer.batch_decode(outputs, skip_special_tokens=True)

    def compile_tiles(self, tiles: Tiles) -> None:
        precompile(tiles, torch.device("cuda"))

    def time_tile(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        if (shape, activations) not in self._gemm_trials:
            self._gemm_trials.clear()  # operands take hundreds of megabytes, so only the latest are kept
            self._gemm_trials[shape, activations] = GemmTrial(shape, activations, torch.device("cuda"))
        try:
            return self._gemm_trials[shape, activations].microseconds(tile)
        except (TritonError, WrongResult) as error:  # these leave the device in good order
            return Failure(f"{type(error).__name__}: {error}")

    def replay_gemms(self, config: Config, tiles: Tiles) -> Replay:
        self._gemm_trials.clear()
        replay = GemmReplay(config.bench.shapes, config.gemm.activations, dict(tiles), torch.device("cuda"))
        milliseconds, errors = {}, {}
        for done, rows in enumerate(config.bench.rows):
            self._report(done / len(config.bench.rows))
            milliseconds[rows], errors[rows] = replay.contest(rows)
        return Replay(milliseconds, errors)
