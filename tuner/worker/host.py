"""What a worker offers. `BuiltinBackend` calls these methods by name."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from triton.errors import TritonError

import servetune
from servetune.kernels.bench.gemm_replay import GemmReplay
from servetune.kernels.bench.gemm_trial import GemmTrial, WrongResult
from servetune.kernels.bench.grouped_trial import GroupedTrial, held_weights
from servetune.kernels.gemm.identity import kernel_identities
from servetune.kernels.gemm.precompile import precompile
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import Activations, Quantization, Shape, Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.launch.timing import copy_bytes_per_ms
from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.layout import Layout
from servetune.tuner.backends.base import EngineSpeed, Gemms, GroupedSpeed, Loaded, Replay
from servetune.tuner.config.schema import Config, ModelConfig
from servetune.tuner.processes.loop import Report
from servetune.tuner.traffic.workloads import workload_notes
from servetune.tuner.trials.trial import Environment, Failure, Measurement, SizeCost, Tiles, Trial
from servetune.tuner.worker.engine_bench import bench_engine, check_bench
from servetune.tuner.worker.fit import Outline
from servetune.tuner.worker.handoff import ContextRole
from servetune.tuner.worker.head_training import HeadTraining
from servetune.tuner.worker.ranks import Rank, RankGroup, sharing_the_cores
from servetune.tuner.worker.serving import Serving
from servetune.tuner.worker.specs import Engines


class Host:
    _environment: Environment
    _source: ModelSource
    _context_role: ContextRole
    _training: HeadTraining

    def __init__(self, report: Report, connection: Connection) -> None:
        self._report, self._connection = report, connection
        self._sources: dict[object, ModelSource] = {}
        self._groups: dict[tuple[ModelConfig, Layout], RankGroup] = {}
        self._rank = Rank(lambda _: None)  # if this worker follows another
        self._servings: list[Serving] = []
        self._gemm_trials: dict[tuple[Shape, Activations], GemmTrial | GroupedTrial] = {}

    def claim_device(self, wanted: str) -> Environment:
        on_gpu = wanted != "cpu" and torch.cuda.is_available()
        if wanted == "cuda" and not on_gpu:
            raise BadInput(f"device: torch {torch.__version__} finds no CUDA GPU. Use device=cpu.")
        gpu = describe_gpu(torch.device("cuda")) if on_gpu else None
        if gpu and gpu.capability < 80:
            raise BadInput(f"device: {gpu.name} is older than compute capability 8.0. Use device=cpu.")
        versions = {"servetune": servetune.__version__, "python": platform.python_version()}
        versions |= {"torch": str(torch.__version__)} | {n: version(n) for n in ("triton", "transformers")}
        versions |= kernel_identities()
        name = gpu.name if gpu else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
        self._environment = Environment("builtin", "cuda" if gpu else "cpu", name, gpu, versions)
        return self._environment

    def gpu_ids(self) -> list[str]:
        """Of the visible GPUs, in order. They are the same whatever CUDA_VISIBLE_DEVICES says."""
        return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]

    def open_model(self, model: ModelConfig) -> Quantization:
        key = model.path, model.random_weights, model.layers
        if key not in self._sources:
            self._sources[key] = ModelSource(*key)
        self._source = self._sources[key]
        return self._source.stored_as

    def load(self, config: Config) -> Loaded:
        """Configs that are loaded side by side share their weights if they can."""
        self.open_model(config.model)
        key = config.model, config.parallel.layout
        serving = Serving(config, self._source, self._groups.get(key), self._environment, self._report)
        self._groups[key] = serving.ranks
        self._servings.append(serving)
        notes = workload_notes(config)
        if any(seats.layout.ep > 1 for seats in config.seats) and not self._source.has_experts:
            notes += ("The model has no experts, so ep has no effect.",)
        return replace(
            serving.describe(),
            index=len(self._servings) - 1,
            stored_as=self._source.stored_as,
            model_type=self._source.model_type,
            notes=notes,
        )

    def as_rank(self, processes: int, method: str, *arguments: object) -> None:
        with sharing_the_cores(processes):
            getattr(self._rank, method)(*arguments)

    def follow_leader(self, processes: int) -> None:
        self._rank.follow(self._connection, processes)

    def measure(self, trial: Trial, give_up_after_s: float) -> Measurement | Failure:
        self._drop_operands()
        return self._servings[trial.loaded].measure(trial, give_up_after_s)

    def size_costs(self, trial: Trial) -> dict[int, SizeCost]:
        self._drop_operands()
        return self._servings[trial.loaded].size_costs(trial)

    def gemms(self, config: Config) -> Gemms:
        outline = Outline(config.changed({"draft.name": "none"}), self._source)
        return tuple(outline.of(config.seats[0])[0].gemms().items())

    def check_engine_bench(self, config: Config) -> None:
        check_bench(config, self._source)

    def bench_engine(self, trial: Trial) -> EngineSpeed:
        return bench_engine(trial, self._source, self._report)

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
        return self._source.decode(outputs)

    def copy_bandwidth(self) -> float:
        return copy_bytes_per_ms(torch.device("cuda")) / 1e6

    def compile_tiles(self, tiles: Tiles) -> None:
        precompile(tiles, torch.device("cuda"))

    def time_tile(self, shape: Shape, tile: Tile, activations: Activations) -> float | Failure:
        try:
            return self._gemm_trial(shape, activations).microseconds(tile)
        except (TritonError, WrongResult) as error:  # these leave the device in good order
            return Failure(f"{type(error).__name__}: {error}")

    def bench_grouped(self, shape: Shape, tile: Tile | None, activations: Activations) -> GroupedSpeed:
        trial, default = (
            self._gemm_trial(shape, activations),
            default_tile(shape, describe_gpu(torch.device("cuda"))),
        )
        assert isinstance(trial, GroupedTrial)
        times = trial.microseconds(tile or default), trial.microseconds(default), trial.peer_microseconds()
        return GroupedSpeed(shape, *times, trial.read_bytes)

    def replay_gemms(self, config: Config, shapes: Sequence[tuple[int, int, int]], tiles: Tiles) -> Replay:
        self._drop_operands()
        replay = GemmReplay(shapes, config.gemm.activations, dict(tiles), torch.device("cuda"))
        milliseconds, errors = {}, {}
        for done, rows in enumerate(config.bench.rows):
            self._report(done / len(config.bench.rows))
            milliseconds[rows], errors[rows] = replay.contest(rows)
        return Replay(milliseconds, errors, replay.marlin_obstacle)

    def _gemm_trial(self, shape: Shape, activations: Activations) -> GemmTrial | GroupedTrial:
        if (key := (shape, activations)) not in self._gemm_trials:
            self._gemm_trials.clear()  # operands take hundreds of megabytes, so only the latest are kept
            torch.cuda.empty_cache()  # nothing else frees the pool of their graphs
            device = torch.device("cuda")
            self._gemm_trials[key] = (
                GroupedTrial(shape, device) if shape.is_grouped else GemmTrial(*key, device)
            )
        return self._gemm_trials[key]

    def _drop_operands(self) -> None:
        self._gemm_trials.clear()
        held_weights.cache_clear()
