"""Our search beside `triton.autotune`, on the same tiles and from empty caches. It takes M, N and K."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

from servetune.kernels.bench.gemm_trial import GemmTrial
from servetune.kernels.formats import mxfp8
from servetune.kernels.gemm.checks import random_matrix
from servetune.kernels.gemm.dense import gemm_triton
from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.shapes.gemm import Shape

DEVICE = torch.device("cuda", 0)


def by_servetune(shape, folder):
    settings = [f"bench.shapes=[[{shape.n},{shape.k},1]]", f"bench.rows=[{shape.m}]", "gemm.tiles=null"]
    command = [sys.executable, "-m", "servetune", "bench", "gemm", *settings, "home=home", "out=run"]
    environment = os.environ | {"TRITON_CACHE_DIR": f"{folder}/ours"}
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    result = json.loads(Path(folder, "run/result.json").read_bytes())
    print(f"servetune: {result['tuning_s']:.1f} s, in a command of {time.perf_counter() - started:.1f} s")
    return Tile(**result["tiles"][0]["tile"])


def by_autotune(tiles, launch):
    """A tile sets the host's tensor descriptors too, so the autotuner wraps the launcher, not the kernel."""
    launcher = SimpleNamespace(arg_names=[], fn=launch, run=lambda tile, **_: launch(tile))
    tuner = triton.autotune([triton.Config({"tile": tile}) for tile in tiles], key=[])(launcher)
    started = time.perf_counter()
    tuner.run()
    print(f"triton.autotune: {time.perf_counter() - started:.1f} s for {len(tiles)} tiles")
    return tuner.best_config.kwargs["tile"]


def main(shape, folder):
    os.environ |= {"TRITON_CACHE_DIR": f"{folder}/theirs", "TRITON_DEFAULT_FP_FUSION": "1"}
    winners = {"servetune": by_servetune(shape, folder)}
    x, weight = (
        random_matrix(shape.m, shape.k, DEVICE),
        mxfp8.quantize(random_matrix(shape.n, shape.k, DEVICE)),
    )

    def launch(tile):
        return gemm_triton(x, weight, "bf16", tile)

    winners["triton.autotune"] = by_autotune(legal_tiles(shape, "bf16", describe_gpu(DEVICE)), launch)
    timers = {
        "in a graph": GemmTrial(shape, "bf16", DEVICE).microseconds,
        "by do_bench": lambda tile: 1e3 * triton.testing.do_bench(lambda: launch(tile), return_mode="median"),
    }
    for method, timer in timers.items():
        rounds = [{name: timer(tile) for name, tile in winners.items()} for _ in range(7)]
        for name, tile in winners.items():
            print(f"{name} chose {tile}: {statistics.median(r[name] for r in rounds):.2f} us {method}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Shape(*map(int, sys.argv[1:])), scratch)
