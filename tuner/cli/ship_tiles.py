"""`make tiles`: rebuilds the table that ships for this GPU. It writes into the package."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from servetune.kernels.gemm.tile_table import SHIPPED_FOLDER
from servetune.runtime.models.source import ModelSource
from servetune.tuner import cli
from servetune.tuner.base.text import as_typed
from servetune.tuner.commands.bench_gemm import minimax_m3

_BUDGET = "bench.rows=[8,16,32,64,128,256]", "search.tile_trials=64"


def rebuild(model_paths: Sequence[str]) -> int:
    weights = {(n, k) for tp in (1, 4) for n, k, _ in minimax_m3(tp)}
    for path in model_paths:
        source = ModelSource(path, random_weights=True)
        model, _ = source.outline(source.placement(torch.bfloat16, torch.device("meta"), "mxfp8"))
        weights |= {(shape.n, shape.k) for shape in model.gemms()}
    shapes = as_typed([[n, k, 1] for n, k in sorted(weights)])
    in_fp8 = ["bench.shapes=model", "model.random_weights=true", "model.quantization=fp8"]
    searches = [[f"bench.shapes={shapes}"], *([*in_fp8, f"model.path={path}"] for path in model_paths)]
    with tempfile.TemporaryDirectory() as folder:
        earlier: list[str] = []  # each search adds to the table of the one before
        for number, settings in enumerate(searches):
            table = Path(folder, str(number), "tiles.json")
            if code := cli.main(["bench", "gemm", *settings, *_BUDGET, *earlier, f"out={table.parent}"]):
                return code
            earlier = [f"gemm.tiles={table}"]
        name = re.sub(r"\W+", "-", json.loads(table.read_bytes())["device"].lower())
        shutil.copy(table, SHIPPED_FOLDER / f"{name}.json")
    return 0


if __name__ == "__main__":
    sys.exit(rebuild(sys.argv[1:]))
