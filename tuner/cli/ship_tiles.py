"""`make tiles`: rebuilds the table that ships for this GPU. It writes into the package.

Its arguments are the weight formats to search, and by default all. The other formats keep their tiles.
"""

import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from servetune.kernels.gemm.tile_table import SHIPPED_FOLDER, TileTable
from servetune.runtime.models.source import ModelSource
from servetune.tuner import cli
from servetune.tuner.base.files import write_json
from servetune.tuner.base.text import as_typed
from servetune.tuner.commands.bench_gemm import minimax_m3
from servetune.tuner.jobs.given_tiles import read_tile_table

_QWEN, _LLAMA = "Qwen/Qwen3-8B", "meta-llama/Llama-3.1-8B-Instruct"
_MODELS = {
    "mxfp8": (_QWEN, _LLAMA, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "fp8": (_QWEN, _LLAMA),
    "fp8_block": ("Qwen/Qwen3-8B-FP8",),
}
_TRIALS = {"mxfp8": 64, "fp8": 24, "fp8_block": 24}
_ROWS = "bench.rows=[8,16,32,64,128,256]"


def rebuild(formats: Sequence[str]) -> int:
    if unknown := set(formats) - _MODELS.keys():
        sys.exit(f"{min(unknown)} is no format of the table. Use {', '.join(_MODELS)}.")
    with tempfile.TemporaryDirectory() as folder:
        for form in formats:
            for number, settings in enumerate(_searches(form)):
                out, budget = Path(folder, f"{form}-{number}"), f"search.tile_trials={_TRIALS[form]}"
                if code := cli.main(["bench", "gemm", *settings, _ROWS, budget, f"out={out}"]):
                    return code
                _ship(read_tile_table(out / "tiles.json"))
    return 0


def _searches(form: str) -> list[list[str]]:
    if form != "mxfp8":
        in_fp8 = ["bench.shapes=model", "model.random_weights=true", "model.quantization=fp8"]
        return [[*in_fp8, f"model.path={path}"] for path in _MODELS[form]]
    weights = {(n, k) for tp in (1, 4) for n, k, _ in minimax_m3(tp)}
    for path in _MODELS[form]:
        source = ModelSource(path, random_weights=True)
        model, _ = source.outline(source.placement(torch.bfloat16, torch.device("meta"), "mxfp8"))
        weights |= {(shape.n, shape.k) for shape in model.gemms()}
    return [[f"bench.shapes={as_typed([[n, k, 1] for n, k in sorted(weights)])}"]]


def _ship(found: TileTable) -> None:
    name = re.sub(r"\W+", "-", found.origin.device.lower())
    file, entries = SHIPPED_FOLDER / f"{name}.json", {}
    for table in (read_tile_table(file), found) if file.exists() else (found,):
        for entry in table.entries:
            origin = entry.tuned_with or table.origin
            entries[entry.shape] = replace(entry, tuned_with=None if origin == found.origin else origin)
    write_json(file, replace(found, entries=tuple(entries[shape] for shape in sorted(entries))).plain())


if __name__ == "__main__":
    sys.exit(rebuild(sys.argv[1:] or list(_MODELS)))
