import pytest
import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on deliberate overflows


def wide_range(rows, k, device="cpu"):
    """Blocks from 2^-90 to 2^120, whose elements span E4M3's subnormals too."""
    blocks = torch.randn(rows, k // 32, 32) * torch.exp2(torch.randint(-14, 1, (rows, k // 32, 32)).float())
    return (blocks * torch.exp2(torch.randint(-90, 120, (rows, k // 32, 1)).float())).view(rows, k).to(device)


def every_code_and_scale(device):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[(codes & 0x7F) == 0x7F] = 0  # NaN elements are refused at load
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 8)
    return Mxfp8(codes.repeat(256, 1).view(torch.float8_e4m3fn).to(device), scales.to(device))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_reference_equals_torchao_bit_for_bit():
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    torch.manual_seed(0)
    x = wide_range(64, 1024).bfloat16()
    x[0, :32] = 0
    scales, elements = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    ours = mxfp8.quantize_reference(x)
    assert torch.equal(ours.scales, scales.view(torch.uint8))
    assert torch.equal(ours.elements.float(), elements.float())
    theirs = to_dtype(elements, scales, torch.float8_e4m3fn, 32, torch.float32)
    assert_same(mxfp8.widen_reference(ours, torch.float32), theirs)
    every = every_code_and_scale("cpu")
    theirs = to_dtype(
        every.elements, every.scales.view(torch.float8_e8m0fnu), torch.float8_e4m3fn, 32, torch.float32
    )
    assert_same(mxfp8.widen_reference(every, torch.float32), theirs)


@pytest.mark.parametrize("quantize", [mxfp8.quantize_reference, mxfp8.quantize_triton])
@pytest.mark.parametrize(
    ("amax", "scale", "element"),
    [
        (448.0, 127, 448.0),
        (448.03125, 128, 224.0),
        (256.0, 127, 256.0),
        (-1.0, 119, -256.0),
        (0.0, 0, 0.0),
        (2.0**-130, 0, 0.125),
        (1.5 * 2.0**127, 246, 384.0),
        (float("inf"), 255, 0.0),
        (float("nan"), 255, 0.0),
    ],
)
def test_scale_rounds_up(quantize, amax, scale, element, device):
    x = torch.zeros(1, 32, device=device)
    x[0, 5] = amax
    quantized = quantize(x)
    assert (quantized.scales.item(), quantized.elements.float()[0, 5].item()) == (scale, element)


@pytest.mark.parametrize("source_dtype", [torch.float32, torch.bfloat16])
def test_triton_quantises_as_the_reference_does(source_dtype, device):
    x = wide_range(37, 576, device).to(source_dtype)
    ours, reference = mxfp8.quantize_triton(x), mxfp8.quantize_reference(x.cpu())
    assert torch.equal(ours.scales.cpu(), reference.scales)
    assert torch.equal(ours.codes.cpu(), reference.codes)


def test_round_trip_is_quantise_then_widen(device, dtype):
    x = wide_range(37, 96, device).to(dtype)
    x[1, 40] = float("inf")
    expected = mxfp8.widen_reference(mxfp8.quantize_reference(x), dtype)
    assert expected[1, 32:64].isnan().all()
    assert_same(mxfp8.round_trip_triton(x), expected)


@pytest.mark.parametrize("widen", [mxfp8.widen_reference, mxfp8.widen_triton])
def test_widening_is_exact_for_every_code_and_scale(widen, device, dtype):
    matrix = every_code_and_scale(device)
    factors = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], dtype=torch.float64)
    assert_same(widen(matrix, dtype).cpu(), (matrix.elements.cpu().double() * factors[:, None]).to(dtype))


def test_malformed_operands_are_refused():
    with pytest.raises(ValueError, match="divisible by 32, not 48"):
        mxfp8.quantize(torch.zeros(2, 48))
    good = mxfp8.quantize(torch.ones(2, 64))
    with pytest.raises(ValueError, match="do not fit"):
        Mxfp8(good.elements, good.scales[:1])
