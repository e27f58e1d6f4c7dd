"""The W8A8 GEMM's designs, against the float64 product of the quantised operands."""

import random

import pytest
import torch

from servetune.kernels.bench.fp8_trial import Fp8Trial
from servetune.kernels.formats import fp8
from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.formats.fp8_input import quantize_input
from servetune.kernels.fused.norm import add_rms_norm_to_fp8
from servetune.kernels.fused.routing import group
from servetune.kernels.gemm.checks import WrongResult, check_product, checked_error, random_matrix
from servetune.kernels.gemm.fp8 import plain
from servetune.kernels.gemm.fp8.launch import fp8_native, fp8_reference, fp8_tiled
from servetune.kernels.gemm.fp8.rules import VENDOR_TILE
from servetune.kernels.gemm.rules import default_tile, legal_tiles, why_illegal
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.launch.timing import capture
from servetune.kernels.shapes.gemm import Shape
from some_gpus import GPUS, H100

# One group of warps and two, and each budget of registers. Few stages make the ring turn often.
RINGS = [(8, 128, 2, 3), (32, 64, 1, 2), (64, 128, 2, 2), (128, 128, 1, 2), (256, 128, 1, 3)]


@pytest.fixture(params=["fp8", "fp8_block"])
def form(request):
    return request.param


@pytest.fixture(params=RINGS, ids=str)
def ring_tile(request, form, device):
    block_m, block_n, unroll, stages = request.param
    if describe_gpu(device).capability != 90 or (form, block_m) == ("fp8_block", 256):
        pytest.skip("not offered")
    return lambda design, split_k=1: Tile(design, block_m, block_n, unroll, split_k, block_n // 16, stages)


def operands(m, n, k, form, device, dtype=torch.bfloat16):
    scaling = Scaling(by_block=form == "fp8_block")
    x = quantize_input(random_matrix(m, k, device).to(dtype), scaling)
    return x, fp8.quantize(random_matrix(n, k, device), scaling)


def test_the_reference_is_the_sum_of_scaled_blocks():
    x, weight = operands(3, 5, 320, "fp8_block", "cpu")
    blocks = zip(x.elements.double().split(128, 1), weight.elements.double().split(128, 1), strict=True)
    expected = sum(
        a @ b.T * x.scales[block, :, None] * weight.scales[:, block] for block, (a, b) in enumerate(blocks)
    )
    torch.testing.assert_close(fp8_reference(x, weight), expected)


@pytest.mark.parametrize(("m", "n", "k", "split_k"), [(1, 70, 96, 1), (19, 33, 576, 2), (40, 64, 640, 5)])
def test_the_plain_design(m, n, k, split_k, form, device, dtype):
    x, weight = operands(m, n, k, form, device, dtype)
    out = fp8_tiled(x, weight, None, Tile("plain", 16, 64, 1, split_k, 4, 2))
    checked_error(out, fp8_reference(x, weight))


@pytest.mark.parametrize("fan_out", [1, 3])
def test_each_pair_meets_its_own_expert(fan_out, form, device, dtype):
    x, weight = operands(42 // fan_out, 5 * 48, 320, form, device, dtype)
    experts = torch.tensor([0] * 20 + [4, -1, 2] * 7 + [2], dtype=torch.int32, device=device)
    experts = experts[torch.randperm(42, device=device)]
    out = fp8_tiled(x, weight, group(experts, 5), Tile("plain", 16, 32, 1, 2, 2, 2))
    every = fp8_reference(x, weight).repeat_interleave(fan_out, 0).view(42, 5, 48)
    checked_error(out[experts >= 0], every[experts >= 0, experts[experts >= 0]])


@pytest.mark.gpu
def test_without_fp8_tensor_cores_it_computes_the_same(form, monkeypatch, device):
    monkeypatch.setattr(plain, "_element_type", lambda _: torch.uint8)
    x, weight = operands(19, 200, 576, form, device)
    checked_error(fp8_tiled(x, weight, None, Tile("plain", 16, 64, 1, 1, 4, 3)), fp8_reference(x, weight))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 128), (7, 208, 640), (260, 144, 1152), (5, 70, 576)])
def test_the_native_path(m, n, k, form, device):
    """cuBLAS pads block scales to fours along M, and in some layouts along K."""
    x, weight = operands(m, n, k, form, device)
    checked_error(fp8_native(x, weight), fp8_reference(x, weight))


@pytest.mark.parametrize(("m", "n", "k"), [(3, 128, 512), (260, 384, 1024), (7, 256, 640), (9, 208, 512)])
def test_the_native_path_with_a_scale_for_each_square(m, n, k, device):
    x, _ = operands(m, n, k, "fp8_block", device)
    sizes = 4 * torch.rand(-(-n // 128), k // 128, device=device).kron(torch.ones(128, 128, device=device))
    weight = fp8.quantize(random_matrix(n, k, device) * sizes[:n], Scaling(by_block=True), 128)
    assert (weight.scales_of_squares is None) == bool(n % 128)
    checked_error(fp8_native(x, weight), fp8_reference(x, weight))
    assert operands(m, n, k, "fp8_block", device)[1].scales_of_squares is None


def summed_in_14_bits(x, weight):
    """As Hopper sums: 32 products and the sum so far are cut below the largest one's 14th bit."""

    def cut(values, largest):
        unit = (largest.clamp(min=1e-9).log2().floor() - 13).exp2()
        return (values / unit).trunc() * unit

    total = torch.zeros(len(x), len(weight.elements), 1)
    for a, b in zip(x.elements.float().split(32, 1), weight.elements.float().split(32, 1), strict=True):
        terms = torch.cat([a[:, None] * b, total], 2)
        total = cut(terms, terms.abs().amax(2, keepdim=True)).sum(2, keepdim=True)
        total = cut(total, total.abs())
    return (total[..., 0] * x.scales.T * weight.scales.T).bfloat16()


def test_a_trial_allows_the_tensor_cores_error_and_no_fault():
    torch.manual_seed(0)
    shape = Shape(32, 64, 28672, "fp8")
    x, weight = operands(shape.m, shape.n, shape.k, "fp8", "cpu")
    out, reference = summed_in_14_bits(x, weight), fp8_reference(x, weight)
    check_product(out, reference, shape)
    last_step = x.values(torch.float64)[:, -128:] @ fp8.widen(weight, torch.float64)[:, -128:].T
    one_lost = out.masked_fill(out == out.max(), 0)
    for faulty in (out - last_step, one_lost):
        with pytest.raises(WrongResult):
            check_product(faulty, reference, shape)
    with pytest.raises(WrongResult):
        checked_error(out, reference)


def test_an_input_that_is_scaled_otherwise_is_refused():
    (x, _), (_, weight) = (operands(1, 16, 256, form, "cpu") for form in ("fp8", "fp8_block"))
    with pytest.raises(ValueError, match="2 scales for each token"):
        fp8_tiled(x, weight, None, VENDOR_TILE)


@pytest.mark.gpu
def test_any_shape_and_split(ring_tile, form, device):
    rng = random.Random(0)
    for _ in range(12):
        steps, m = rng.randint(1, 9), rng.randint(1, 1 << rng.randint(0, 9))
        x, weight = operands(m, 16 * rng.randint(1, 1 << rng.randint(1, 8)), 256 * steps, form, device)
        for tile in (ring_tile("stream"), ring_tile("ring", rng.randint(1, steps))):
            checked_error(fp8_tiled(x, weight, None, tile), fp8_reference(x, weight))
    x, weight = operands(5, 71, 512, form, device)
    checked_error(fp8_tiled(x, weight, None, ring_tile("ring", 2)), fp8_reference(x, weight))
    assert not arrival_counters(1, device).any()


@pytest.mark.gpu
@pytest.mark.parametrize(("design", "split_k"), [("stream", 1), ("ring", 4)])
def test_a_chain_of_overlapping_launches_equals_separate_ones(design, split_k, ring_tile, form, device):
    """Each GEMM reads what the kernel before it wrote, into memory that is reused along the chain."""
    tile, gain = ring_tile(design, split_k), torch.ones(4096, dtype=torch.bfloat16, device=device)
    x = random_matrix(tile.block_m, 4096, device)
    weights = [operands(1, 4096, 4096, form, device)[1] for _ in range(8)]
    results = []

    def chain():
        y = x
        for weight in weights:
            y = fp8_tiled(add_rms_norm_to_fp8(y, None, gain, 1e-6, weight.scaling)[1], weight, None, tile)
        results.append(y)

    graph = capture(chain)
    replayed = results[-1]
    for _ in range(10):
        x.normal_()
        graph.replay()
        chain()
        assert torch.equal(replayed, results.pop())


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [0, 16])
def test_a_trial_times_the_default_tile_and_its_peer(experts, form, device):
    shape = Shape(24, 512, 1024, form, experts, 2)
    trial = Fp8Trial(shape, device)
    assert trial.microseconds(default_tile(shape, describe_gpu(device))) > 0
    assert trial.peer_microseconds() > 0


@pytest.mark.gpu
def test_the_longest_sums_of_a_large_model_pass_their_check(form, device):
    shape = Shape(256, 8192, 28672, form)
    trial = Fp8Trial(shape, device)
    assert trial.microseconds(default_tile(shape, describe_gpu(device))) > 0
    assert trial.peer_microseconds() > 0


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_every_gpu_has_a_legal_default_for_every_shape(gpu, form):
    for m in (1, 24, 64, 128, 256, 8192):
        for shape in (
            Shape(m, 6144, 4096, form),
            Shape(m, 70, 576, form),
            Shape(m, 256, 640, form),
            Shape(m, 24576, 4096, form),
            Shape(m, 1536, 2048, form, 128, 8),
        ):
            assert why_illegal(default_tile(shape, gpu), shape, "bf16", gpu) is None, shape


def test_the_vendors_kernel_competes_wherever_it_can_run():
    def designs(shape, gpu=H100):
        return {tile.design for tile in legal_tiles(shape, "bf16", gpu)}

    assert designs(Shape(8, 6144, 4096, "fp8")) == {"ring", "stream", "vendor"}
    assert designs(Shape(8, 960, 576, "fp8")) == {"plain", "vendor"}
    assert designs(Shape(8, 6144, 4096, "fp8"), GPUS["L4"]) == {"plain", "vendor"}
    assert designs(Shape(8, 6144, 4096, "fp8"), GPUS["A100"]) == {"plain"}
    assert designs(Shape(8, 960, 576, "fp8_block")) == {"plain"}
    assert designs(Shape(8, 1536, 2048, "fp8", 128, 8)) == {"plain"}
    assert "FP8 weights" in why_illegal(VENDOR_TILE, Shape(8, 6144, 4096), "bf16", H100)
