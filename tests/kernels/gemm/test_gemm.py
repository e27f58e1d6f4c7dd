import random
from functools import partial

import pytest
import torch

from servetune.kernels.bench.gemm_trial import GemmTrial
from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.checks import WrongResult, checked_error, default_tiles_fault, random_matrix
from servetune.kernels.gemm.dense import gemm_native, gemm_reference, gemm_triton
from servetune.kernels.gemm.rules import default_tile, legal_tiles, why_illegal
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch import chaining as launch
from servetune.kernels.shapes.gemm import Shape
from some_gpus import GPUS, H100

MODES = [("bf16", "widen"), ("bf16", "skinny"), ("mxfp8", "widen"), ("mxfp8", "diagonal")]
M3_SHAPES = [(9216, 6144), (6144, 8192), (24576, 6144), (6144, 12288), (6144, 6144), (6144, 3072)]


def operands(shape, device, dtype):
    x = random_matrix(shape.m, shape.k, device).to(dtype)
    return x, mxfp8.quantize(random_matrix(shape.n, shape.k, device))


def check(x, weight, activations, tile):
    tolerance = 4e-3 if x.dtype == torch.bfloat16 else 1e-5
    out = gemm_triton(x, weight, activations, tile)
    checked_error(out, gemm_reference(x, weight, activations), tolerance)
    return out


@pytest.mark.parametrize(("activations", "design"), MODES)
@pytest.mark.parametrize(
    ("shape", "unroll", "split_k"),
    [
        (Shape(1, 1, 32), 1, 1),
        (Shape(3, 70, 96), 1, 2),  # one scale to a word, and an uneven split
        (Shape(17, 130, 576), 3, 3),  # two
        (Shape(5, 64, 1280), 2, 4),  # four
    ],
    ids=str,
)
def test_odd_shapes(shape, unroll, split_k, activations, design, device, dtype):
    x, weight = operands(shape, device, dtype)
    tile = Tile(design, 8, 64, unroll, split_k, 4, 3)
    first = check(x, weight, activations, tile)
    assert torch.equal(gemm_triton(x, weight, activations, tile), first)


@pytest.mark.parametrize("seed", range(12))
def test_any_legal_tile_on_any_shape(seed, device, dtype):
    rng = random.Random(seed)
    shape = Shape(rng.randint(1, 70), rng.randint(1, 200), 32 * rng.randint(1, 24))
    activations = rng.choice(["bf16", "mxfp8"])
    gpu = launch.describe_gpu(device) if device.type == "cuda" and seed % 2 else GPUS["L4"]
    tile = rng.choice(legal_tiles(shape, activations, gpu))
    check(*operands(shape, device, dtype), activations, tile)


@pytest.mark.parametrize(("activations", "design"), MODES)
@pytest.mark.parametrize(("scale", "x_exponent"), [(0, 110), (1, 110), (60, 0), (200, -60), (246, -110)])
def test_extreme_scales(scale, x_exponent, activations, design, device, dtype):
    x, weight = operands(Shape(4, 64, 256), device, dtype)
    extreme = Mxfp8(weight.elements, torch.full_like(weight.scales, scale))
    check(x * 2.0**x_exponent, extreme, activations, Tile(design, 8, 64, 1, 2, 4, 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("activations", "design"), MODES)
def test_zero_blocks_add_nothing_and_nan_scales_spoil_their_column(activations, design, device, dtype):
    x, dense = random_matrix(4, 256, device).to(dtype), random_matrix(64, 256, device)
    x[1], x[2, 32:96], dense[7], dense[9, 64:160] = 0, 0, 0, 0
    weight, tile = mxfp8.quantize(dense), Tile(design, 8, 64, 1, 2, 4, 3)
    out = check(x, weight, activations, tile)
    assert not out[1].any()
    assert not out[:, 7].any()
    weight.scales[20, 3] = 255
    spoiled = ~gemm_triton(x, weight, activations, tile).isfinite()
    assert spoiled[:, 20].all()
    assert spoiled.sum() == 4


def test_split_k_beyond_the_shared_counters(monkeypatch, device, dtype):
    monkeypatch.setattr(launch, "_SHARED_COUNTERS", 1)
    monkeypatch.setattr(launch, "_shared_counters", launch._shared_counters.__wrapped__)
    check(*operands(Shape(20, 130, 256), device, dtype), "bf16", Tile("widen", 8, 64, 1, 2, 4, 3))


@pytest.mark.parametrize("activations", ["bf16", "mxfp8"])
def test_native_path_computes_the_same_function(activations, device):
    x, weight = operands(Shape(9, 100, 576), device, torch.bfloat16)
    out = gemm_native(x, weight, activations)
    checked_error(out, gemm_reference(x, weight, activations))
    with pytest.raises(WrongResult):
        checked_error(out, gemm_reference(x, weight, "mxfp8" if activations == "bf16" else "bf16"))


@pytest.mark.parametrize("wrong", [4.0, float("nan")])
def test_the_check_sees_one_bad_element_among_millions(wrong):
    reference = torch.ones(2000, 2000, dtype=torch.float64)
    out = reference.clone()
    out[3, 4] = wrong
    with pytest.raises(WrongResult, match="1 elements far off"):
        checked_error(out, reference)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_the_default_tile_is_always_legal(gpu):
    rng = random.Random(0)
    for _ in range(2000):
        shape = Shape(
            rng.randint(1, 1 << rng.randint(0, 13)), rng.randint(1, 30000), 32 * rng.randint(1, 500)
        )
        assert why_illegal(default_tile(shape, gpu), shape, "bf16", gpu) is None


@pytest.mark.parametrize(
    ("name", "k", "plain", "with_mxfp8_activations"),
    [
        ("A100", 6144, {"widen", "skinny"}, set()),
        ("L4", 6144, {"widen", "skinny"}, {"diagonal"}),
        ("H100", 6144, {"ring", "stream"}, set()),
        ("H100", 6176, {"widen", "skinny"}, {"diagonal"}),
        ("B200", 6144, {"widen", "skinny"}, {"diagonal", "scaled"}),
    ],
)
def test_the_gpu_the_shape_and_the_mode_limit_the_designs(name, k, plain, with_mxfp8_activations):
    def designs(activations):
        return {tile.design for tile in legal_tiles(Shape(32, 6144, k), activations, GPUS[name])}

    assert (designs("bf16"), designs("mxfp8")) == (plain, plain | with_mxfp8_activations)


def test_the_check_of_a_new_gpu_names_a_wrong_result(monkeypatch, device, dtype):
    check_afresh = partial(default_tiles_fault.__wrapped__, GPUS["A100"], dtype, device)
    assert check_afresh() is None
    monkeypatch.setattr("servetune.kernels.gemm.checks.gemm_triton", lambda *args: gemm_triton(*args) * 1.02)
    assert "failed on A100 with WrongResult" in check_afresh()


def test_a_hopper_tile_is_refused_elsewhere():
    shape = Shape(8, 6144, 6144)
    assert "needs a Hopper GPU" in why_illegal(default_tile(shape, H100), shape, "bf16", GPUS["B200"])


@pytest.mark.gpu
def test_the_blackwell_design_which_other_gpus_emulate(device):
    check(
        *operands(Shape(17, 130, 1280), device, torch.bfloat16), "mxfp8", Tile("scaled", 16, 128, 2, 2, 4, 2)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), M3_SHAPES)
def test_full_size_shapes_are_right_and_repeatable(n, k, device):
    for m in (1, 16, 32, 64, 200):
        shape = Shape(m, n, k)
        x, weight = operands(shape, device, torch.bfloat16)
        tile = default_tile(shape, launch.describe_gpu(device))
        first = check(x, weight, "bf16", tile)
        assert all(torch.equal(gemm_triton(x, weight, "bf16", tile), first) for _ in range(50))


@pytest.mark.gpu
def test_a_wrong_tile_is_never_timed(monkeypatch, device):
    trial, tile = GemmTrial(Shape(4, 512, 512), "bf16", device), Tile("widen", 8, 64, 1, 1, 4, 3)
    assert trial.microseconds(tile) > 0
    monkeypatch.setattr(
        "servetune.kernels.bench.gemm_trial.gemm_triton", lambda *args: gemm_triton(*args) * 1.02
    )
    with pytest.raises(WrongResult):
        trial.microseconds(tile)


@pytest.mark.gpu
def test_a_tile_that_goes_wrong_only_in_a_graph_is_never_timed(monkeypatch, device):
    def racy(*arguments):
        return gemm_triton(*arguments) + torch.cuda.is_current_stream_capturing()

    monkeypatch.setattr("servetune.kernels.bench.gemm_trial.gemm_triton", racy)
    with pytest.raises(WrongResult, match="in a graph"):
        GemmTrial(Shape(4, 512, 512), "bf16", device).microseconds(Tile("widen", 8, 64, 1, 1, 4, 3))


@pytest.mark.gpu
def test_many_trials_take_no_more_memory_than_a_few(device):
    shape = Shape(128, 4096, 512)
    trial, tile = GemmTrial(shape, "bf16", device), default_tile(shape, launch.describe_gpu(device))
    reserved = []
    for _ in range(12):
        trial.microseconds(tile)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
