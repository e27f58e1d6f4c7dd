"""FP8 weights and inputs, alone and inside the kernels that make a layer's input."""

import pytest
import torch

from servetune.kernels.formats import fp8, matrix
from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.formats.fp8_input import quantize_input_reference, quantize_input_triton
from servetune.kernels.fused import activation, norm

SCALINGS = {"token": Scaling(), "block": Scaling(by_block=True), "fixed": Scaling(fixed=0.013)}


@pytest.fixture(params=SCALINGS)
def scaling(request):
    return SCALINGS[request.param]


def uneven(rows, k, device, dtype):
    return (torch.randn(rows, k, device=device) * torch.randn(k, device=device).exp()).to(dtype)


def assert_equal(one, other):
    assert torch.equal(one.scales, other.scales)
    assert torch.equal(one.elements.view(torch.uint8), other.elements.view(torch.uint8))


@pytest.mark.parametrize("by_block", [False, True])
def test_each_group_reaches_448_and_each_value_is_within_half_a_step(by_block):
    weight = uneven(9, 576, "cpu", torch.float32)
    weight[3] = 0
    quantized = fp8.quantize(weight, Scaling(by_block))
    for group, values in enumerate(weight.split(128 if by_block else 576, 1)):
        elements = quantized.elements.float().split(128 if by_block else 576, 1)[group]
        scales = quantized.scales[:, group, None]
        assert elements.abs().amax(1).tolist() == [448 * (row != 3) for row in range(9)]
        assert ((elements * scales - values).abs() <= values.abs() / 16 + scales / 1024).all()
    assert torch.equal(fp8.widen(quantized, torch.float32)[:, -64:], elements[:, -64:] * scales)


@pytest.mark.parametrize("k", [32, 576, 2176])
def test_the_kernel_quantises_as_torch_does(k, scaling, device, dtype):
    x = uneven(3, k, device, dtype)
    x[1] = 0
    assert_equal(quantize_input_triton(x, scaling), quantize_input_reference(x, scaling))


def test_a_fixed_scale_saturates(device, dtype):
    x = torch.tensor([[1e4, -1e4, 1.0, 0.0] * 8], device=device, dtype=dtype)
    assert quantize_input_triton(x, Scaling(fixed=0.5)).values(dtype)[0, :4].tolist() == [224, -224, 1, 0]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_alone(bad, device, dtype):
    x = uneven(3, 64, device, dtype)
    x[1, 5] = bad
    assert quantize_input_triton(x, Scaling()).values(dtype).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("width", [96, 1184])
def test_quantising_inside_an_op_equals_quantising_its_result(width, scaling, device, dtype):
    x, gain = uneven(3, 2 * width, device, dtype), torch.randn(2 * width, device=device).to(dtype)
    summed, normed = norm.add_rms_norm_triton(x, x, gain, 0.1)
    fused_sum, fused = norm.add_rms_norm_to_fp8_triton(x, x, gain, 0.1, scaling)
    assert torch.equal(fused_sum, summed)
    assert_equal(fused, quantize_input_reference(normed, scaling))
    for clamp in (None, activation.Clamp(1.702, 7.0)):
        gated = activation.silu_and_mul_triton(x, clamp=clamp)
        fused = activation.silu_and_mul_to_fp8_triton(x, scaling, clamp)
        assert_equal(fused, quantize_input_reference(gated, scaling))


def test_layers_that_share_an_input_keep_their_weights_and_take_the_largest_fixed_scale():
    parts = [fp8.quantize(size * torch.randn(4, 32), Scaling(fixed=size)) for size in (0.1, 3.0, 0.5)]
    whole = matrix.stacked(parts)
    assert whole.scaling == Scaling(fixed=3.0)
    assert torch.equal(
        fp8.widen(whole, torch.float32), torch.cat([fp8.widen(p, torch.float32) for p in parts])
    )
    assert matrix.stacked([*parts, fp8.quantize(torch.ones(1, 32), Scaling())]).scaling == Scaling()


def test_searched_scales_round_no_row_worse_and_the_whole_better(device):
    torch.manual_seed(0)
    weight = torch.randn(64, 576, device=device) * torch.randn(576, device=device).exp()
    weight[0] = 0
    plain, searched = (
        (fp8.widen(quantized, torch.float64) - weight).square().sum(1)
        for quantized in (fp8.quantize(weight, Scaling()), fp8.quantize_closely(weight))
    )
    assert (searched <= plain * 1.0001).all()
    assert searched.sum() < 0.9 * plain.sum()
