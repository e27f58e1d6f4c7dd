"""`servetune bench gemm`: tunes tiles for a list of shapes, then replays them beside cuBLAS and Marlin."""

import time
from functools import partial

from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TileService
from servetune.tuner.search.tiles.space import shapes_to_tune
from servetune.tuner.search.tiles.trials import as_tiles, copy_bandwidth, search_tiles
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.benchmarks import GemmBenchResult, NamedGroupedSpeed, TunedTile
from servetune.tuner.trials.timings import Replay
from servetune.tuner.trials.trial import Gemms, Loaded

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


def run(invocation: Invocation) -> None:
    plan = JobPlan("bench", _run_name, shares_work=True, needs_our_runtime=True, loads_model=False)
    with open_job(
        invocation, plan, partial(_prepare, invocation.given.as_given("model.quantization"))
    ) as job:
        config, gpu, gemms = job.config, job.environment.gpu, job.loaded.gemms
        shapes = tuple((shape.n, shape.k, count) for shape, count in gemms if shape.is_mxfp8_layer)
        launches = shapes_to_tune(gemms, dict.fromkeys(config.bench.rows, 1))
        started = time.monotonic()
        tuned = search_tiles(job, launches, gpu) if gpu and config.search.tile_trials else []
        tuning_s, tiles = time.monotonic() - started, as_tiles(tuned, job.given_tiles.tiles)
        table_file = job.write_tiles(tiles, [found.shape.bucket() for found in tuned])
        replay, grouped = Replay({}, {}, None), _grouped(job, tiles)
        if shapes:
            with progress_bar("Replay") as progress:
                call = call_of(TileService.replay, config, shapes, tiles)
                replay = succeeded(job.backend.attempt(call, progress), "The replay")
        if replay.why_no_marlin:
            job.note(f"Marlin is left out: {replay.why_no_marlin}.")
        metrics: Metrics = {
            f"replay_ms/{rows}/{contender}": milliseconds
            for rows, contenders in replay.milliseconds.items()
            for contender, milliseconds in contenders.items()
        }
        result = GemmBenchResult(
            **job.header(),
            metrics=metrics,
            shapes=shapes,
            replay_ms=replay.milliseconds,
            relative_error=replay.relative_error,
            grouped=grouped,
            tiles=[TunedTile.of(found) for found in tuned],
            copy_gb_s=copy_bandwidth(job) if tuned or grouped else None,
            tuning_s=tuning_s,
        )
        job.conclude(result, [table_file])


def _run_name(config: Config) -> str:
    return f"bench gemm {config.bench.shapes if isinstance(config.bench.shapes, str) else 'listed shapes'}"


def _grouped(job: Job[BuiltinBackend], tiles: Tiles) -> list[NamedGroupedSpeed]:
    """All but the MXFP8 linear layers, each alone: a whole model's experts fit no GPU."""
    config, by_bucket, speeds = job.config, dict(tiles), []
    grouped = (weights for weights, _ in job.loaded.gemms if not weights.is_mxfp8_layer)
    for shape in (weights.at(m) for weights in grouped for m in config.bench.rows):
        call = call_of(
            TileService.bench_grouped, shape, by_bucket.get(shape.bucket()), config.gemm.activations
        )
        speed = succeeded(job.backend.attempt(call), str(shape))
        speeds.append(NamedGroupedSpeed(**vars(speed), matrix=shape.matrix_name))
    return speeds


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
    stored_as = backend.checkpoint(config.model).stored_as
    if quantization == "auto":
        quantization = "mxfp8" if stored_as == "none" else stored_as
    if gemms := backend.ask(call_of(TileService.gemms, config.changed({"model.quantization": quantization}))):
        return gemms
    raise BadInput("model.quantization: with none, this model has no GEMM of ours. Use fp8, mxfp8 or nvfp4.")
