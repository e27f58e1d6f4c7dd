"""The public op and its module."""

import json

import pytest
import torch
from torch import nn

from servetune import ops
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.dense import gemm_reference
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape


def dtype_on(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= 6e-3 * expected.double().norm()


@pytest.mark.parametrize("activations", ["bf16", "mxfp8"])
@pytest.mark.parametrize("leading", [(), (0,), (1,), (3, 5), (200,), (300,)])
def test_the_op_is_the_product_of_the_quantised_operands(leading, activations, device):
    elements, scales = ops.quantize(torch.randn(200, 256, device=device))
    x = torch.randn(*leading, 257, device=device, dtype=dtype_on(device))[..., 1:]  # strided and misaligned
    expected = (
        gemm_reference(x.reshape(-1, 256), Mxfp8(elements, scales), activations)
        if x.numel()
        else x.new_empty(0)
    )
    assert_near(
        torch.ops.servetune.mxfp8_linear(x, elements, scales, activations), expected.view(*leading, 200)
    )


def test_torch_finds_the_op_well_registered(device):
    elements, scales = ops.quantize(torch.randn(64, 128, device=device))
    x = torch.randn(4, 128, device=device, dtype=dtype_on(device))
    torch.library.opcheck(ops.mxfp8_linear, (x, elements.view(torch.uint8), scales))


def test_a_model_keeps_its_outputs_under_compile_a_cast_and_a_reload(device):
    def build():
        model = nn.Sequential(
            nn.Linear(128, 256), nn.SiLU(), nn.Linear(256, 72, bias=False), nn.Linear(72, 32)
        )
        model.add_module("lm_head", nn.Linear(32, 8))
        return model.to(device, dtype_on(device)).requires_grad_(False)

    model, other, x = build(), build(), torch.randn(40, 128, device=device, dtype=dtype_on(device))
    unquantized = model(x)
    assert ops.replace_linears(model) == ops.replace_linears(other) == ["0", "2"]
    eager = model(x)
    assert 0 < (eager - unquantized).norm() < 0.05 * unquantized.norm()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other.cpu().to(device, dtype_on(device))(x), eager)
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, **options)
    with torch.inference_mode():
        for rows in (40, 40, 40, 3, 3, 3):  # warm-up, capture and replay
            assert_near(compiled(x[:rows]).clone(), eager[:rows])


@pytest.mark.gpu
def test_a_tables_tile_is_the_one_that_runs(tmp_path, device):
    tile = {
        "design": "widen",
        "block_m": 16,
        "block_n": 64,
        "unroll": 1,
        "split_k": 2,
        "warps": 4,
        "stages": 3,
    }
    table = {"format": 1, "device": torch.cuda.get_device_name(), "triton": "any", "activations": "bf16"}
    (tmp_path / "t.json").write_text(
        json.dumps(table | {"entries": [{"shape": {"m": 16, "n": 128, "k": 512}, "tile": tile}]})
    )
    linear = nn.Linear(512, 128, device=device, dtype=torch.bfloat16)
    x = torch.randn(9, 512, device=device, dtype=torch.bfloat16)
    tuned, shipped = (
        ops.MXFP8Linear.from_linear(linear, tiles=tiles) for tiles in (tmp_path / "t.json", "shipped")
    )
    assert_near(tuned(x), shipped(x))
    assert ops._gemm(device, x.dtype, "bf16", tuned.tiles).launched == {Shape(16, 128, 512): Tile(**tile)}


def test_bad_arguments_are_named(tmp_path):
    elements, scales = ops.quantize(torch.randn(8, 64))
    calls = {
        "divisible by 32": lambda: ops.quantize(torch.randn(8, 48)),
        "NaN": lambda: ops.quantize(torch.full((8, 32), torch.nan)),
        "do not fit": lambda: ops.mxfp8_linear(torch.randn(2, 32), elements, scales),
        "are not MXFP8": lambda: ops.mxfp8_linear(torch.randn(2, 64), elements.float(), scales),
        "floating point": lambda: ops.mxfp8_linear(torch.ones(2, 64, dtype=torch.int32), elements, scales),
        "activations is 'fp4'": lambda: ops.MXFP8Linear(elements, scales, activations="fp4"),
        "tiles: .* cannot be read": lambda: ops.MXFP8Linear(elements, scales, tiles=tmp_path / "absent.json"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_two_streams_can_run_the_kernel_at_once(device):
    """So narrow a layer splits K, and its launches count their parts."""
    layers = [
        ops.MXFP8Linear(*ops.quantize(torch.randn(256, 16384, device=device).bfloat16())) for _ in range(2)
    ]
    x = torch.randn(4, 16384, device=device).bfloat16()
    wanted, streams, got = [layer(x) for layer in layers], [torch.cuda.Stream() for _ in layers], []
    torch.cuda.synchronize()
    for stream, layer in zip(streams, layers, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)  # so that both queues are full before either starts
            got.append([layer(x) for _ in range(200)])
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for outs, right in zip(got, wanted, strict=True) for out in outs)
