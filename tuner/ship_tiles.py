"""`make tiles`: rebuilds the table that ships for this GPU. It writes into the package.

Every Hopper tile is timed. The other designs compile anew for each K, so they are sampled.
"""

import random
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from servetune.kernels.gemm_rules import legal_tiles
from servetune.kernels.gemm_tiles import HOPPER_DESIGNS, Gpu, Shape, Tile
from servetune.tuner import run_folder
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.commands.bench_gemm import minimax_m3
from servetune.tuner.config import ModelConfig
from servetune.tuner.console import say
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.tile_search import fastest
from servetune.tuner.tile_table import SHIPPED_FOLDER, TileTable
from servetune.tuner.trial import Failure, RunFailed
from servetune.tuner.worker.process import Worker

_ROWS = (8, 16, 32, 64, 128, 256)
_SAMPLED = 10


def rebuild(backend: BuiltinBackend, model_paths: Sequence[str]) -> Path:
    environment = backend.claim_device("cuda")
    assert environment.gpu
    weights = [*minimax_m3(tp=1), *minimax_m3(tp=4)]
    for path in model_paths:
        backend.open_model(
            ModelConfig(path=path, dtype="bfloat16", quantization="mxfp8", random_weights=True)
        )
        weights += backend.mxfp8_shapes()
    shapes = shapes_to_tune({(n, k) for n, k, _ in weights}, _ROWS)
    candidates = {shape: _candidates(shape, environment.gpu) for shape in shapes}
    backend.compile_tiles(tuple((shape, tile) for shape, tiles in candidates.items() for tile in tiles))
    table = []
    for shape, tiles in candidates.items():
        time = partial(backend.time_tile, shape, activations="bf16")
        times = {}
        for tile in tiles:
            if isinstance(outcome := time(tile), Failure):
                say(f"{shape}: {tile} failed: {outcome.reason}", "yellow")
            else:
                times[tile] = outcome
        if not (found := fastest(time, shape, tiles[0], sorted(times, key=times.__getitem__))):
            raise RunFailed(f"the default tile of {shape} failed")
        say(f"{shape}: {found.tile} takes {found.tuned_us:.1f} us, and the default {found.default_us:.1f}")
        table.append((shape, found.tile))
    file = Path(str(SHIPPED_FOLDER), re.sub(r"\W+", "-", environment.device.lower()) + ".json")
    return run_folder.write_json(
        file, TileTable.of(tuple(table), "bf16", environment).model_dump(mode="json")
    )


def _candidates(shape: Shape, gpu: Gpu) -> list[Tile]:
    default, *others = legal_tiles(shape, "bf16", gpu)
    portable = [tile for tile in others if tile.design not in HOPPER_DESIGNS]
    sampled = random.Random(0).sample(portable, min(_SAMPLED, len(portable)))
    return [default, *(tile for tile in others if tile.design in HOPPER_DESIGNS), *sampled]


if __name__ == "__main__":
    worker = Worker(Path("servetune-home", "cache", "triton").resolve())
    try:
        say(f"Wrote {rebuild(BuiltinBackend(worker, timeout_s=600), sys.argv[1:])}")
    finally:
        worker.stop()
