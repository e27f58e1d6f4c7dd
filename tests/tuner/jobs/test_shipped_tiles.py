from dataclasses import replace

import pytest

from servetune.kernels.gemm.identity import kernel_identities, kernel_of
from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.gemm.tile_table import TileTable, shipped_tables
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.cli import ship_tiles
from servetune.tuner.commands.bench_gemm import minimax_m3
from servetune.tuner.jobs.given_tiles import GivenTiles, TileSource
from servetune.tuner.trials.measurement import Environment
from some_gpus import H100
from tiny_models import outline

VERSIONS = {"torch": "2.11.0+cu130", "triton": "3.6.0", "gemm_kernel": kernel_identities()["gemm_kernel"]}
HOST = Environment("builtin", "cuda", "NVIDIA H100 80GB HBM3", H100, VERSIONS)
QWEN_QKV = [Shape(1, 6144, 4096)]


@pytest.mark.thorough
def test_every_shipped_tile_is_one_that_the_search_offers():
    (table,) = shipped_tables()
    assert all(entry.tile in legal_tiles(entry.shape, "bf16", H100) for entry in table.entries)


@pytest.mark.parametrize(
    "preset", ["qwen3_8b", "llama3_1_8b", pytest.param("smollm2_135m", marks=pytest.mark.hub)]
)
def test_the_table_covers_each_preset_and_minimax_m3(preset, configs):
    (config,) = configs(f"model={preset}", device="cuda")
    weights = set(outline(config.model.path)[0].gemms())
    weights |= {Shape(1, n, k) for tp in (1, 4) for n, k, _ in minimax_m3(tp)}
    given = TileSource(config).usable(weights, HOST)
    assert {shape for shape, _ in given.tiles} == {
        shape.at(m).bucket() for m in range(1, 257) for shape in weights
    }
    assert (given.notes, given.foreign) == ([], {})


@pytest.mark.parametrize("path", ["Qwen/Qwen3-8B", "Qwen/Qwen3-8B-FP8", "meta-llama/Llama-3.1-8B-Instruct"])
def test_the_table_covers_the_large_dense_presets_in_fp8(path, configs):
    weights = set(outline(path, "fp8")[0].gemms())
    given = TileSource(configs()[0]).usable(weights, replace(HOST, versions=VERSIONS | kernel_identities()))
    assert {shape.weights for shape in weights} == {"fp8_block" if path.endswith("FP8") else "fp8"}
    assert (len(given.tiles), given.notes) == (6 * len(weights), [])


def test_it_serves_only_its_own_card_and_says_when_a_version_differs(configs):
    shipped, untuned = (TileSource(configs(*extra)[0]) for extra in ([], ["gemm.tiles=null"]))
    assert untuned.usable(QWEN_QKV, HOST) == GivenTiles()
    assert shipped.usable(QWEN_QKV, replace(HOST, device="NVIDIA H100 PCIe")) == GivenTiles()
    assert shipped.usable(QWEN_QKV, replace(HOST, device="CPU", gpu=None)) == GivenTiles()
    for name in VERSIONS:
        newer = replace(HOST, versions=VERSIONS | {name: "newer"})
        assert shipped.usable([], newer) == GivenTiles()
        given = shipped.usable(QWEN_QKV, newer)
        assert (len(given.tiles), len(given.foreign)) == (6, 6)
        assert "not tuned here" in given.notes[0]
        assert f"{VERSIONS[name]} (here newer)" in given.notes[0]


def test_they_were_tuned_with_the_kernel_as_it_is():
    """After a change to the kernel's code, run `make tiles`."""
    (table,) = shipped_tables()
    for entry in table.entries:
        assert (entry.tuned_with or table.origin).kernel == kernel_identities()[kernel_of(entry.shape)]


@pytest.mark.thorough
def test_each_rebuilt_format_joins_the_others(modelled, monkeypatch, tmp_path):
    modelled.set(device="Modelled GPU")
    monkeypatch.setattr(ship_tiles, "SHIPPED_FOLDER", tmp_path)
    monkeypatch.setattr(ship_tiles, "_ROWS", "bench.rows=[8]")
    monkeypatch.setattr(ship_tiles, "_TRIALS", dict.fromkeys(ship_tiles._TRIALS, 1))
    monkeypatch.setitem(ship_tiles._MODELS, "mxfp8", ["Qwen/Qwen3-8B"])
    assert ship_tiles.rebuild(["mxfp8"]) == ship_tiles.rebuild(["fp8"]) == 0
    table = TileTable.from_json((tmp_path / "modelled-gpu.json").read_text())
    shapes = {entry.shape for entry in table.entries}
    assert {Shape(8, 24576, 4096), Shape(8, 4096, 4096, "fp8")} <= shapes
    with pytest.raises(SystemExit, match="int4 is no format"):
        ship_tiles.rebuild(["int4"])
