"""servetune's MXFP8 GEMM and its tuned tiles, for any PyTorch code. docs/kernel.md is the manual.

Importing this registers `torch.ops.servetune.mxfp8_linear`. It needs only torch and Triton.
"""

import warnings
from collections.abc import Callable, Collection
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast, get_args

import torch
from torch import nn

from servetune.kernels.formats import mxfp8
from servetune.kernels.gemm.routes import Gemm, NativeGemm, TritonGemm, why_no_triton
from servetune.kernels.gemm.rules import why_illegal
from servetune.kernels.gemm.tile_table import BadTable, TileTable, shipped_tables
from servetune.kernels.launch.chaining import arrival_counters, describe_gpu
from servetune.kernels.shapes.gemm import Activations, Shape

__all__ = ["MXFP8Linear", "mxfp8_linear", "quantize", "replace_linears"]

_MOST_DECODE_ROWS = 256  # beyond them, widening the weights for cuBLAS is faster than an untuned tile
_ALIGNMENT = 16  # bytes, for the copy engine


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight [N, K] as float8_e4m3fn elements [N, K] and uint8 E8M0 scales [N, K / 32]."""
    if weight.ndim != 2 or weight.shape[1] % mxfp8.BLOCK:
        raise ValueError(f"an MXFP8 weight is [N, K] with K divisible by 32, not {list(weight.shape)}")
    if not weight.isfinite().all():
        raise ValueError("the weight holds a NaN or an infinity")
    with torch.cuda.device_of(weight):
        matrix = mxfp8.quantize(weight.detach())
    return matrix.elements, matrix.scales


@torch.library.custom_op("servetune::mxfp8_linear", mutates_args=())
def mxfp8_linear(
    x: torch.Tensor,
    elements: torch.Tensor,
    scales: torch.Tensor,
    activations: str = "bf16",
    tiles: str = "shipped",
) -> torch.Tensor:
    """x [..., K] times the transposed weight, as [..., N]. `tiles` is "shipped" or a tiles.json."""
    out_shape = _checked_shape(x, elements, scales, activations)
    if not x.numel():
        return x.new_empty(out_shape)
    weight = mxfp8.Mxfp8(_aligned(elements).view(torch.float8_e4m3fn), _aligned(scales).view(torch.uint8))
    rows = _aligned(x.reshape(-1, x.shape[-1]))
    with torch.cuda.device_of(x):
        gemm = _gemm(x.device, x.dtype, cast(Activations, activations), tiles)
        if isinstance(gemm, TritonGemm) and len(rows) > _MOST_DECODE_ROWS:
            is_tuned = Shape(len(rows), *weight.shape).bucket() in gemm.tiles
            gemm = gemm if is_tuned else NativeGemm(gemm.activations)
        return gemm(rows, weight).view(out_shape)


@mxfp8_linear.register_fake
def _(
    x: torch.Tensor,
    elements: torch.Tensor,
    scales: torch.Tensor,
    activations: str = "bf16",
    tiles: str = "shipped",
) -> torch.Tensor:
    return x.new_empty(_checked_shape(x, elements, scales, activations))


class MXFP8Linear(nn.Module):
    """An inference-only `nn.Linear` with MXFP8 weights."""

    elements: torch.Tensor  # as bytes, which `.to(dtype)` leaves alone
    scales: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        elements: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        activations: str = "bf16",
        tiles: str | PathLike[str] = "shipped",
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = elements.shape
        _checked_shape(
            scales.new_empty(0, self.in_features, dtype=torch.float32), elements, scales, activations
        )
        self.register_buffer("elements", elements.contiguous().view(torch.uint8))
        self.register_buffer("scales", scales.contiguous().view(torch.uint8))
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.activations = activations
        self.tiles = "shipped" if tiles == "shipped" else str(Path(tiles).expanduser().resolve())
        if self.tiles != "shipped":
            _table(self.tiles)
        self._prepare()

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, activations: str = "bf16", tiles: str | PathLike[str] = "shipped"
    ) -> Self:
        return cls(*quantize(linear.weight), linear.bias, activations, tiles)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = mxfp8_linear(x, self.elements, self.scales, self.activations, self.tiles)
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._prepare()
        return self

    def _prepare(self) -> None:
        """What outlives a call must not be allocated inside a CUDA graph's pool."""
        device = self.elements.device
        if device.type == "cuda":
            with torch.cuda.device(device):
                arrival_counters(1, device)
                _gemm(device, torch.bfloat16, cast(Activations, self.activations), self.tiles)


def replace_linears(
    model: nn.Module,
    activations: str = "bf16",
    tiles: str | PathLike[str] = "shipped",
    skip: Collection[str] = ("lm_head",),
) -> list[str]:
    """Swaps each plain `nn.Linear` whose K is divisible by 32, in place, and returns their names.

    `skip` holds whole names or last parts. A subclass stays, since its owner may read its weight.
    """
    names = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if name and type(module) is nn.Linear and module.in_features % mxfp8.BLOCK == 0
        if name not in skip and name.rpartition(".")[2] not in skip
    ]
    for name in names:
        model.set_submodule(
            name, MXFP8Linear.from_linear(cast(nn.Linear, model.get_submodule(name)), activations, tiles)
        )
    return names


def _checked_shape(
    x: torch.Tensor, elements: torch.Tensor, scales: torch.Tensor, activations: str
) -> list[int]:
    if activations not in get_args(Activations):
        raise ValueError(f"activations is {activations!r}; use 'bf16' or 'mxfp8'")
    if elements.dtype not in (torch.float8_e4m3fn, torch.uint8) or scales.dtype not in (
        torch.float8_e8m0fnu,
        torch.uint8,
    ):
        raise ValueError(f"{elements.dtype} elements and {scales.dtype} scales are not MXFP8")
    n, k = elements.shape
    if k % mxfp8.BLOCK or tuple(scales.shape) != (n, k // mxfp8.BLOCK) or x.shape[-1] != k:
        raise ValueError(
            f"x {list(x.shape)}, elements {list(elements.shape)} and scales {list(scales.shape)} do not fit"
        )
    if not (x.is_floating_point() and x.device == elements.device == scales.device):
        raise ValueError(
            f"x ({x.dtype}, {x.device}) must be floating point, and on the weight's {elements.device}"
        )
    return [*x.shape[:-1], n]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


@cache
def _table(path: str) -> TileTable:
    try:
        return TileTable.from_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"tiles: {path} cannot be read ({error}). Check the path.") from None
    except BadTable as error:
        raise ValueError(f"tiles: {path} {error}. Name a tiles.json from `tune`, or use 'shipped'.") from None


@cache
def _gemm(device: torch.device, dtype: torch.dtype, activations: Activations, tiles: str) -> Gemm:
    tables = shipped_tables() if tiles == "shipped" else [_table(tiles)]
    if why_no_triton(dtype, device):
        return NativeGemm(activations)
    gpu = describe_gpu(device)
    if tiles != "shipped" and tables[0].origin.device != gpu.name:
        warnings.warn(
            f"{tiles} was tuned on {tables[0].origin.device}, so {gpu.name} runs default tiles", stacklevel=2
        )
    entries = (entry for table in tables if table.origin.device == gpu.name for entry in table.entries)
    legal = {e.shape: e.tile for e in entries if not why_illegal(e.tile, e.shape, activations, gpu)}
    return TritonGemm(activations, legal, gpu)
