"""Times every legal tile of some GEMMs on this GPU, for tests to replay searches on: record_tiles.py FILE"""

import json
import lzma
import random
import sys
from dataclasses import asdict, astuple
from pathlib import Path

import torch
import triton

from servetune.kernels.bench.gemm_trial import GemmTrial
from servetune.kernels.gemm.precompile import precompile
from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.shapes.gemm import Shape

# The search is designed on the first group. The second is only ever scored.
GROUPS = {
    "design": [(16, 4096, 4096), (32, 4096, 12288), (64, 6144, 3072), (128, 6144, 8192), (16, 6144, 768)],
    "held_out": [(8, 9216, 6144), (32, 1536, 6144), (64, 2304, 6144), (256, 6144, 4096), (16, 576, 1536)],
}
PASSES = 3
DEVICE = torch.device("cuda", 0)


def record(shape, tiles):
    """Each pass has an order of its own, so that drift falls on no kind of tile."""
    trial, times = GemmTrial(shape, "bf16", DEVICE), {tile: [] for tile in tiles}
    for seed in range(PASSES):
        for tile in random.Random(seed).sample(tiles, len(tiles)):
            times[tile].append(round(trial.microseconds(tile), 3))
    return [{"tile": astuple(tile), "us": us} for tile, us in times.items()]


def main(file):
    gpu = describe_gpu(DEVICE)
    spaces = {Shape(*s): legal_tiles(Shape(*s), "bf16", gpu) for shapes in GROUPS.values() for s in shapes}
    precompile([(shape, tile) for shape, tiles in spaces.items() for tile in tiles], DEVICE)
    recording = {
        "gpu": asdict(gpu),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "pairs": [],
    }
    for shape, tiles in spaces.items():
        group = next(name for name, shapes in GROUPS.items() if astuple(shape) in shapes)
        recording["pairs"].append({"shape": astuple(shape), "group": group, "timings": record(shape, tiles)})
        file.write_bytes(lzma.compress(json.dumps(recording).encode()))
        print(f"{shape}: {len(tiles)} tiles", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
