"""`servetune bench gemm`: tunes tiles for a list of shapes, then replays them beside cuBLAS and Marlin."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.runtime.errors import BadInput
from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.config import Config
from servetune.tuner.console import progress_bar, results
from servetune.tuner.job import succeeded
from servetune.tuner.job_start import open_job
from servetune.tuner.metrics import Metrics
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.tile_search import as_tiles, copy_bandwidth, search_tiles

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
    with open_job("bench gemm", given, _prepare, with_model=False) as job:
        config, gpu, shapes = job.config, job.environment.gpu, job.loaded.mxfp8_gemms
        launches = shapes_to_tune(shapes, dict.fromkeys(config.bench.rows, 1))
        started = time.monotonic()
        tuned = search_tiles(job, launches, gpu) if gpu and config.search.tile_trials else []
        tuning_s, tiles = time.monotonic() - started, as_tiles(tuned, job.given.tiles)
        table_file = job.write_tiles(tiles, [found.shape.bucket() for found in tuned])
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
            "tiles": [asdict(found) for found in tuned],
            "copy_gb_s": copy_bandwidth(job) if tuned else None,
            "tuning_s": tuning_s,
        }
        results.print(summary(job.save(metrics, sections, [table_file])))


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    if config.device != "cuda":
        raise BadInput("device: `bench gemm` needs a CUDA GPU, and this run has none. Use a GPU host.")
    return Loaded(_named_shapes(backend, config))


def _named_shapes(backend: BuiltinBackend, config: Config) -> Shapes:
    match config.bench.shapes:
        case "minimax_m3_tp1":
            return minimax_m3(tp=1)
        case "minimax_m3_tp4":
            return minimax_m3(tp=4)
        case "model":
            backend.open_model(config.model)
            return backend.mxfp8_shapes()
        case listed:
            return listed
