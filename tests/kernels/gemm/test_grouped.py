"""NVFP4, routing and the grouped GEMM."""

import random
from dataclasses import replace

import pytest
import torch

from servetune.kernels.bench.grouped_trial import GroupedTrial, modelled_routing, random_weights
from servetune.kernels.formats import matrix, nvfp4
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.fused import routing
from servetune.kernels.gemm.checks import checked_error, random_matrix
from servetune.kernels.gemm.grouped import grouped_reference, grouped_triton, nvfp4_native
from servetune.kernels.gemm.rules import default_tile, legal_tiles, why_illegal
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.shapes.gemm import Shape
from some_gpus import GPUS

FORMATS = ("bf16", "mxfp8", "nvfp4")


def every_code_and_scale(device):
    """Each row has one of the 127 scales, and every byte."""
    codes = torch.arange(256, dtype=torch.uint8).repeat(127, 1)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 32)
    return Nvfp4(codes.to(device), scales.to(device), torch.full((127,), 0.0137, device=device))


@pytest.mark.parametrize("widen", [nvfp4.widen_reference, nvfp4.widen_triton])
def test_nvfp4_decodes_as_torchao_does_bit_for_bit(widen):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    ours = every_code_and_scale("cpu")
    theirs = NVFP4Tensor(
        ours.codes, ours.scales.view(torch.float8_e4m3fn), 16, torch.float32, ours.row_scales[0]
    )
    assert torch.equal(widen(ours, torch.float32).view(torch.int32), theirs.dequantize().view(torch.int32))


def test_nvfp4_encodes_as_torchao_does():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    torch.manual_seed(0)
    x = torch.randn(64, 512) * torch.randn(64, 1).exp()
    x[0, :16] = torch.tensor([0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 6]).repeat(2) * 16  # ties
    x[0, 16:32], x[1, 0] = torch.tensor([5.0, -6] * 8) * 16, 6 * 448 / 16
    scales, codes = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    ours = nvfp4.quantize(x)
    assert torch.equal(ours.scales, scales.view(torch.uint8))
    assert torch.equal(ours.codes, codes)
    assert not nvfp4.widen(nvfp4.quantize(torch.zeros(1, 16)), torch.float32).any()


def tiles_for(shape, device):
    """On a GPU, the default and a sample of each design. In the interpreter, one of each portable design."""
    if device.type == "cpu":
        return [
            Tile("skinny", 16, 32, 1, min(2, shape.steps), 4, 2),
            Tile("widen", 16, 64, shape.steps, 1, 4, 2),
        ]
    default, *others = legal_tiles(shape, "bf16", describe_gpu(device))
    random.Random(0).shuffle(others)
    portable = [replace(default_tile(shape, GPUS["A100"]), design=design) for design in ("skinny", "widen")]
    return [default, *portable, *others[:2]]


def test_every_tile_sees_the_exact_nvfp4_values(device, dtype):
    weight, x = every_code_and_scale(device), torch.eye(512, dtype=dtype, device=device)
    weight.row_scales.fill_(1)
    expected = nvfp4.widen_reference(weight, dtype).T
    assert torch.equal(nvfp4.widen_triton(weight, dtype).T, expected)
    assert torch.equal(nvfp4_native(x, weight), expected)
    rows = slice(None) if device.type == "cuda" else slice(3, None, 37)
    for tile in tiles_for(Shape(8, 127, 512, "nvfp4"), device):
        assert torch.equal(grouped_triton(x[rows], weight, None, tile), expected[rows]), tile


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "n", "k"), [(1, 2, 5, 40, 256), (7, 3, 4, 72, 96), (21, 2, 3, 32, 192)]
)
@pytest.mark.thorough("21-2")
def test_each_pair_gets_its_own_experts_product(form, tokens, top_k, experts, n, k, device, dtype):
    k += 8 * (form == "bf16" and k == 96)  # unquantised weights may have any width
    shape = Shape(tokens, n, k, form, experts, top_k)
    weight = random_weights(shape, device)
    weight = weight.to(dtype) if form == "bf16" else weight
    chosen = torch.randint(-1, experts, (tokens, top_k), dtype=torch.int32, device=device)
    chosen[:, 0] = 2  # more than a block for one expert
    own, groups = chosen.flatten() >= 0, routing.group(chosen, experts)
    by_expert = matrix.widened(weight, torch.float64).view(experts, n, k)
    for rows in (tokens, tokens * top_k):
        x = random_matrix(rows, 256, device)[:, :k].to(dtype)
        each = x.double().repeat_interleave(tokens * top_k // rows, 0)
        expected = torch.einsum("pnk,pk->pn", by_expert[chosen.flatten()], each)[own]
        checked_error(grouped_reference(x.double(), weight, groups)[own], expected, 1e-6)
        for tile in tiles_for(shape, device):
            checked_error(grouped_triton(x, weight, groups, tile)[own], expected)


@pytest.mark.parametrize(("sigmoid", "normalized"), [(True, True), (False, True), (False, False)])
def test_routing_and_combining(sigmoid, normalized, device, dtype):
    logits, bias = 3 * torch.randn(9, 12, device=device), torch.randn(12, device=device) - 2
    router = routing.Router(3, bias if sigmoid else None, normalized, 2.0, first=4, count=4)
    ours, reference = routing.route_triton(logits, router), routing.route_reference(logits, router)
    assert torch.equal(ours.experts, reference.experts)
    assert 0 < (ours.experts < 0).sum() < 24
    torch.testing.assert_close(ours.weights, reference.weights)
    outputs, shared = (
        torch.randn(27, 1100, device=device).to(dtype),
        torch.randn(9, 1100, device=device).to(dtype),
    )
    outputs[ours.experts.flatten() < 0] = torch.nan
    for extra in (shared, None):
        torch.testing.assert_close(
            routing.combine_triton(outputs, ours, extra), routing.combine_reference(outputs, ours, extra)
        )


@pytest.mark.parametrize("pairs", [1, 2500])
def test_pairs_are_grouped_in_order(pairs, device):
    experts = torch.randint(-1, 5, (pairs, 1), dtype=torch.int32, device=device)
    ours, reference = routing.group_triton(experts, 6), routing.group_reference(experts, 6)
    listed = int((experts >= 0).sum())
    assert torch.equal(ours.counts, reference.counts)
    assert torch.equal(ours.order[:listed], reference.order[:listed])


def test_modelled_routing_is_uneven_and_never_repeats_an_expert_for_a_token():
    experts = modelled_routing(Shape(4096, 1, 32, "mxfp8", 128, 4), seed=0)
    assert all(len(set(row)) == 4 for row in experts.view(-1, 4).tolist())
    assert 2 < experts.bincount().max() / 128 < 6
    assert len(modelled_routing(Shape(16, 1, 32, "mxfp8", 32, 0.5), seed=0)) == 8


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_every_grouped_shape_has_a_legal_default(gpu):
    rng = random.Random(0)
    for _ in range(300):
        form, experts = rng.choice(FORMATS), rng.choice([1, 8, 128])
        shape = Shape(
            1 << rng.randrange(15), rng.randint(1, 8192), 32 * rng.randint(1, 200), form, experts, 4
        )
        assert why_illegal(default_tile(shape, gpu), shape, "bf16", gpu) is None, shape
    assert "needs" in why_illegal(Tile("ring", 8, 64, 1, 1, 4, 4), shape, "bf16", gpu)
    assert "needs" in why_illegal(Tile("direct", 8, 64, 1, 1, 4, 1), Shape(8, 64, 128), "bf16", gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [*(Shape(64, 1536, 2048, form, 32, 4) for form in FORMATS), Shape(4, 4096, 4096, "nvfp4")],
    ids=str,
)
def test_a_trial_checks_and_times_under_replay(shape, device):
    trial = GroupedTrial(shape, device)
    assert trial.microseconds(default_tile(shape, describe_gpu(device))) > 0
    assert trial.peer_microseconds() > 0
