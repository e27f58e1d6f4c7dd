"""`servetune bench gemm`: tunes tiles for a list of shapes, then replays them beside cuBLAS."""

from collections.abc import Mapping
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.runtime.errors import BadInput
from servetune.tuner import run_folder
from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.config import Config
from servetune.tuner.console import progress_bar, results
from servetune.tuner.exports.native import TILES_FILE
from servetune.tuner.job import open_job, succeeded
from servetune.tuner.metrics import Metrics
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.tile_search import as_records, as_tiles, search_tiles
from servetune.tuner.tile_table import TileTable


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    if config.device != "cuda":
        raise BadInput("device: `bench gemm` needs a CUDA GPU, and this run has none. Use a GPU host.")
    return Loaded(tuple(dict.fromkeys((n, k) for n, k, _ in config.bench.shapes)))


def run(given: Mapping[str, Any]) -> None:
    with open_job("bench gemm", given, _prepare, with_model=False) as job:
        config, gpu = job.config, job.environment.gpu
        shapes = shapes_to_tune(job.loaded.mxfp8_weights, config.bench.rows)
        tuned = search_tiles(job, shapes, gpu) if gpu and config.search.tile_trials else []
        tiles = as_tiles(tuned, job.given_tiles)
        table = TileTable.of(tiles, config.gemm.activations, job.environment)
        table_file = run_folder.write_json(config.out / TILES_FILE, table.model_dump(mode="json"))
        with progress_bar("Replay") as progress:
            replay = succeeded(job.backend.replay_gemms(config, tiles, progress), "The replay")
        metrics: Metrics = {
            f"replay_ms/{rows}/{contender}": milliseconds
            for rows, contenders in replay.milliseconds.items()
            for contender, milliseconds in contenders.items()
        }
        sections = {
            "replay_ms": replay.milliseconds,
            "relative_error": replay.relative_error,
            "tiles": as_records(tuned),
        }
        results.print(summary(job.save(metrics, sections, [table_file])))
