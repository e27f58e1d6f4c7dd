"""Tile tables."""

import json
from dataclasses import replace

import pytest

from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tile_table import TileTable
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.base.errors import BadInput
from servetune.tuner.jobs.given_tiles import GivenTiles, read_tile_table, table_of, usable_tiles
from servetune.tuner.trials.measurement import Environment

VERSIONS = {"torch": "2.11", "triton": "3.6.0", "gemm_kernel": "abc"}
H100 = Environment("builtin", "cuda", "H100", Gpu("H100", 90, 132, 232448), VERSIONS)
TABLE_FORMAT_1 = """{"format": 1, "device": "H100", "torch": "2.11", "triton": "3.6.0",
  "kernel": "abc", "activations": "mxfp8", "entries": [
  {"shape": {"m": 8, "n": 64, "k": 256},
   "tile": {"design": "diagonal", "block_m": 8, "block_n": 64, "unroll": 1,
            "split_k": 2, "warps": 4, "stages": 3}}
]}"""


def test_a_table_of_format_1_opens_and_is_written_back_alike(tmp_path):
    (tmp_path / "t").write_text(TABLE_FORMAT_1)
    given = usable_tiles(read_tile_table(tmp_path / "t"), "mxfp8", H100)
    assert given == GivenTiles(((Shape(8, 64, 256), Tile("diagonal", 8, 64, 1, 2, 4, 3)),), {}, [])
    written = table_of(given.tiles, "mxfp8", H100, {})
    assert written.plain() == json.loads(TABLE_FORMAT_1)


def test_a_table_never_changes_the_activation_mode_or_moves_gpu_silently():
    table = TileTable.from_json(TABLE_FORMAT_1)
    given = usable_tiles(table, "bf16", H100)
    assert (given.tiles, "needs MXFP8 activations" in given.notes[-1].text) == ((), True)
    given = usable_tiles(table, "mxfp8", replace(H100, device="H200"))
    assert (len(given.tiles), "not tuned here" in given.notes[0]) == (1, True)


def test_a_table_that_does_not_name_its_kernel_counts_as_tuned_elsewhere():
    table = TileTable.from_json(TABLE_FORMAT_1.replace('"kernel": "abc", ', ""))
    assert "kernel unknown (here abc)" in usable_tiles(table, "mxfp8", H100).notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format"),
        ('"warps": 4', '"warps": "4"', "entries.0.tile.warps"),
        ('"m": 8', '"m": 5', "power of two"),
        ("]}", "", "Invalid JSON"),
    ],
)
def test_bad_tile_tables(old, new, message, tmp_path):
    (tmp_path / "t").write_text(TABLE_FORMAT_1.replace(old, new))
    with pytest.raises(BadInput, match=message):
        read_tile_table(tmp_path / "t")


def test_each_tile_is_bound_to_its_own_kernel_alone():
    dense, experts = Shape(8, 4096, 4096), Shape(8, 3072, 2048, "nvfp4", 32, 0.5)
    tiles = tuple(sorted((shape, default_tile(shape, H100.gpu)) for shape in (dense, experts)))
    tuned_on = replace(H100, versions=VERSIONS | {"grouped_kernel": "def"})
    table = TileTable.from_json(json.dumps(table_of(tiles, "bf16", tuned_on, {}).plain()))
    assert usable_tiles(table, "bf16", tuned_on) == GivenTiles(tiles, {}, [])
    for kernel, shape in (("gemm_kernel", dense), ("grouped_kernel", experts)):
        later = replace(H100, versions=tuned_on.versions | {kernel: "changed"})
        assert list(usable_tiles(table, "bf16", later).foreign) == [shape]
