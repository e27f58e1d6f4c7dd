"""`servetune bench gemm`: tunes tiles for a list of shapes, then replays them beside cuBLAS and Marlin."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.kernels.gemm.tiles import Shape
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.metrics import Metrics
from servetune.tuner.backends.base import Gemms, Loaded, Replay
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, results
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.start import open_job
from servetune.tuner.search.tiles.space import shapes_to_tune
from servetune.tuner.search.tiles.trials import as_tiles, copy_bandwidth, search_tiles
from servetune.tuner.trials.trial import Tiles

Shapes = tuple[tuple[int, int, int], ...]  # (N, K, count)


def minimax_m3(tp: int) -> Shapes:
    """The 240 MXFP8 GEMMs of one decode step, on one of `tp` ranks."""
    return (
        (9216 // tp, 6144, 60),  # qkv
        (6144, 8192 // tp, 60),  # o
        (24576 // tp, 6144, 3),  # dense gate and up
        (6144, 12288 // tp, 3),  # dense down
        (6144 // tp, 6144, 57),  # the shared expert's gate and up
        (6144, 3072 // tp, 57),  # the shared expert's down
    )


def run(given: Mapping[str, Any]) -> None:
    with open_job(
        "bench gemm", given, partial(_prepare, given["model"]["quantization"]), with_model=False
    ) as job:
        config, gpu, gemms = job.config, job.environment.gpu, job.loaded.gemms
        shapes = tuple((shape.n, shape.k, count) for shape, count in gemms if not shape.is_grouped)
        launches = shapes_to_tune(gemms, dict.fromkeys(config.bench.rows, 1))
        started = time.monotonic()
        tuned = search_tiles(job, launches, gpu) if gpu and config.search.tile_trials else []
        tuning_s, tiles = time.monotonic() - started, as_tiles(tuned, job.given.tiles)
        table_file = job.write_tiles(tiles, [found.shape.bucket() for found in tuned])
        replay, grouped = Replay({}, {}, None), _grouped(job, tiles)
        if shapes:
            with progress_bar("Replay") as progress:
                replay = succeeded(job.backend.replay_gemms(config, shapes, tiles, progress), "The replay")
        if replay.marlin_obstacle:
            job.note(f"Marlin is left out: {replay.marlin_obstacle}.")
        metrics: Metrics = {
            f"replay_ms/{rows}/{contender}": milliseconds
            for rows, contenders in replay.milliseconds.items()
            for contender, milliseconds in contenders.items()
        }
        sections = {
            "shapes": shapes,
            "replay_ms": replay.milliseconds,
            "relative_error": replay.relative_error,
            "grouped": grouped,
            "tiles": [found.described() for found in tuned],
            "copy_gb_s": copy_bandwidth(job) if tuned or grouped else None,
            "tuning_s": tuning_s,
        }
        results.print(summary(job.save(metrics, sections, [table_file])))


def _grouped(job: Job[BuiltinBackend], tiles: Tiles) -> list[dict[str, Any]]:
    """Each alone: a whole model's experts fit no GPU."""
    config, by_bucket = job.config, dict(tiles)
    shapes = [
        weights.at(m) for weights, _ in job.loaded.gemms if weights.is_grouped for m in config.bench.rows
    ]
    outcomes = (
        job.backend.bench_grouped(s, by_bucket.get(s.bucket()), config.gemm.activations) for s in shapes
    )
    return [
        asdict(succeeded(found, str(s))) | {"matrix": s.matrix_name}
        for s, found in zip(shapes, outcomes, strict=True)
    ]


def _prepare(quantization: str, backend: BuiltinBackend, config: Config) -> Loaded:
    if config.device != "cuda":
        raise BadInput("device: `bench gemm` needs a CUDA GPU, and this run has none. Use a GPU host.")
    match config.bench.shapes:
        case "model":
            return Loaded(_of_the_model(backend, config, quantization))
        case "minimax_m3_tp1" | "minimax_m3_tp4" as name:
            shapes = minimax_m3(tp=int(name[-1]))
        case listed:
            shapes = listed
    return Loaded(tuple((Shape(1, n, k), count) for n, k, count in shapes))


def _of_the_model(backend: BuiltinBackend, config: Config, quantization: str) -> Gemms:
    """One rank's. An unquantised checkpoint is taken in MXFP8, unless the config says otherwise."""
    stored_as = backend.open_model(config.model)
    if quantization == "auto":
        quantization = "mxfp8" if stored_as == "none" else stored_as
    if gemms := backend.gemms(config.changed({"model.quantization": quantization})):
        return gemms
    raise BadInput("model.quantization: with none, this model has no GEMM of ours. Use mxfp8 or nvfp4.")
