"""Gluon has no interpreter, so these need a Hopper GPU."""

import random

import pytest
import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.fused.norm import add_rms_norm
from servetune.kernels.gemm.checks import checked_error, random_matrix
from servetune.kernels.gemm.dense import gemm_reference, gemm_triton
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.launch.timing import capture
from servetune.kernels.shapes.gemm import Shape

pytestmark = pytest.mark.gpu

# Both instructions, with one group of warps and with two. Few stages make the ring turn often.
KERNELS = [(8, 128, 2, 3), (16, 64, 1, 2), (32, 64, 2, 3), (128, 128, 1, 2)]


@pytest.fixture(params=KERNELS, ids=str)
def tile_for(request, device):
    if describe_gpu(device).capability != 90:
        pytest.skip("these designs are for Hopper")
    block_m, block_n, unroll, stages = request.param
    return lambda design, split_k=1: Tile(design, block_m, block_n, unroll, split_k, block_n // 16, stages)


def operands(shape, device):
    return random_matrix(shape.m, shape.k, device), mxfp8.quantize(random_matrix(shape.n, shape.k, device))


def test_any_shape_and_split(tile_for, device):
    rng = random.Random(0)
    for _ in range(12):
        steps = rng.randint(1, 9)
        shape = Shape(
            rng.randint(1, 1 << rng.randint(0, 8)), rng.randint(2, 1 << rng.randint(1, 12)), 256 * steps
        )
        x, weight = operands(shape, device)
        for tile in (tile_for("stream"), tile_for("ring", rng.randint(1, steps))):
            checked_error(gemm_triton(x, weight, "bf16", tile), gemm_reference(x, weight, "bf16"))
    assert not arrival_counters(1, device).any()


def test_every_value_is_exact(tile_for, device):
    """Rows of the identity pick out single weights: every element byte, under every scale byte."""
    codes = torch.arange(256, device=device).to(torch.uint8).repeat(247, 1)
    codes[(codes & 0x7F) == 0x7F] = 0  # NaN is refused at load
    scales = (torch.arange(247, device=device)[:, None] + 31 * torch.arange(8, device=device)) % 247
    weight = Mxfp8(codes.view(torch.float8_e4m3fn), scales.to(torch.uint8))
    picked = gemm_triton(
        torch.eye(256, dtype=torch.bfloat16, device=device), weight, "bf16", tile_for("ring")
    )
    assert torch.equal(picked.T, mxfp8.widen_reference(weight, torch.bfloat16))


def test_a_nan_scale_spoils_only_its_column(tile_for, device):
    x, weight = operands(Shape(4, 64, 512), device)
    weight.scales[20, 11] = 255
    spoiled = ~gemm_triton(x, weight, "bf16", tile_for("ring", 2)).isfinite()
    assert spoiled[:, 20].all()
    assert spoiled.sum() == 4


@pytest.mark.parametrize(("design", "split_k"), [("stream", 1), ("ring", 4)])
def test_a_chain_of_overlapping_launches_equals_separate_ones(design, split_k, tile_for, device):
    """Each GEMM reads what the one before wrote, into memory that is reused along the chain."""
    tile, gain = tile_for(design, split_k), torch.ones(4096, dtype=torch.bfloat16, device=device)
    x = random_matrix(tile.block_m, 4096, device)
    weights = [mxfp8.quantize(random_matrix(4096, 4096, device) / 170) for _ in range(8)]
    results = []

    def chain():
        y = x
        for weight in weights:
            y = gemm_triton(gemm_triton(y, weight, "bf16", tile), weight, "bf16", tile)
            y = add_rms_norm(y, None, gain, 1e-6)[1]
        results.append(y)

    graph = capture(chain)
    replayed = results[-1]
    for _ in range(20):
        x.normal_()
        graph.replay()
        chain()
        assert torch.equal(replayed, results.pop())
