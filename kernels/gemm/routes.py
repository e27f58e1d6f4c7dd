"""Which GEMM multiplies quantised weights and experts: ours with its tiles, or the vendor's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.fp8_input import Fp8Input, quantize_input
from servetune.kernels.formats.matrix import Matrix, format_of
from servetune.kernels.formats.mxfp8 import Mxfp8, round_trip
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.checks import default_tiles_fault
from servetune.kernels.gemm.dense import gemm_native, gemm_triton
from servetune.kernels.gemm.fp8.launch import fp8_native, fp8_reference, fp8_tiled
from servetune.kernels.gemm.grouped import grouped_reference, grouped_triton, nvfp4_native
from servetune.kernels.gemm.grouped_rules import FLOAT32_TILE
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import FP8_DESIGNS, HOPPER_DESIGNS, GemmBackend, Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.launch.spare_rows import in_whole_blocks
from servetune.kernels.shapes.gemm import Activations, Shape


@dataclass(frozen=True)
class NativeGemm:
    activations: Activations

    def __call__(self, x: torch.Tensor, weight: Mxfp8 | Nvfp4, rounded: bool = False) -> torch.Tensor:
        if isinstance(weight, Nvfp4):
            return nvfp4_native(x, weight)
        return gemm_native(x, weight, "bf16" if rounded else self.activations)

    def in_fp8(self, x: Fp8Input, weight: Fp8) -> torch.Tensor:
        return fp8_native(x, weight)


@dataclass(frozen=True)
class TritonGemm:
    activations: Activations
    tiles: Mapping[Shape, Tile]  # by bucket
    gpu: Gpu
    launched: dict[Shape, Tile] = field(default_factory=dict)

    def tile(self, shape: Shape) -> Tile:
        return self.tiles.get(shape.bucket()) or default_tile(shape, self.gpu)

    def launching(self, shape: Shape) -> Tile:
        bucket = shape.bucket()
        if bucket not in self.launched:
            self.launched[bucket] = self.tile(bucket)
        return self.launched[bucket]

    def __call__(self, x: torch.Tensor, weight: Mxfp8 | Nvfp4, rounded: bool = False) -> torch.Tensor:
        if isinstance(weight, Nvfp4):
            return grouped_triton(
                x, weight, None, self.launching(Shape(len(x), weight.shape[0], weight.shape[1], "nvfp4"))
            )
        tile = self.launching(Shape(len(x), *weight.shape))
        ready = rounded and tile.design not in FP8_DESIGNS
        rows = in_whole_blocks(x, tile.block_m) if tile.design in HOPPER_DESIGNS else x
        return gemm_triton(rows, weight, "bf16" if ready else self.activations, tile)[: len(x)]

    def in_fp8(self, x: Fp8Input, weight: Fp8) -> torch.Tensor:
        n, k = weight.shape
        return fp8_tiled(x, weight, None, self.launching(Shape(len(x), n, k, format_of(weight))))


Gemm = NativeGemm | TritonGemm


def tile_on_gpu(gemm: Gemm, shape: Shape, device: torch.device) -> Tile | None:
    """None for the vendor's GEMM. That would need every expert widened, so experts get our default tile."""
    if isinstance(gemm, TritonGemm):
        return gemm.tile(shape)
    return default_tile(shape, describe_gpu(device)) if shape.experts else None


def expert_gemm(
    gemm: Gemm, x: torch.Tensor | Fp8Input, weight: Matrix, groups: Groups, shape: Shape
) -> torch.Tensor:
    if isinstance(weight, Fp8):
        quantized = x if isinstance(x, Fp8Input) else quantize_input(x, weight.scaling)
        return _expert_gemm_in_fp8(gemm, quantized, weight, groups, shape)
    assert isinstance(x, torch.Tensor)
    x = round_trip(x) if gemm.activations == shape.weights == "mxfp8" else x
    if not x.is_cuda:
        return grouped_reference(x, weight, groups)
    if isinstance(gemm, TritonGemm):
        return grouped_triton(x, weight, groups, gemm.launching(shape))
    tile = tile_on_gpu(gemm, shape, x.device) if x.dtype == torch.bfloat16 else None
    return grouped_triton(x, weight, groups, tile or FLOAT32_TILE)


def _expert_gemm_in_fp8(gemm: Gemm, x: Fp8Input, weight: Fp8, groups: Groups, shape: Shape) -> torch.Tensor:
    if not x.elements.is_cuda:
        return fp8_reference(x, weight, groups, torch.float32).to(x.dtype)
    if isinstance(gemm, TritonGemm):
        return fp8_tiled(x, weight, groups, gemm.launching(shape))
    return fp8_tiled(x, weight, groups, default_tile(shape, describe_gpu(x.elements.device)))


@dataclass(frozen=True)
class GemmRoutes:
    in_graphs: Gemm
    eager: Gemm
    fallback: str | None = None  # why the Triton kernel was wanted and could not run


def why_no_triton(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the Triton GEMM needs a GPU"
    if dtype != torch.bfloat16:
        return "the Triton GEMM needs model.dtype=bfloat16"
    gpu = describe_gpu(device)
    # The kernels have been run on Hopper. Elsewhere they are only known to compile.
    return None if gpu.capability == 90 else default_tiles_fault(gpu, dtype, device)


def route_gemms(
    backend: GemmBackend,
    activations: Activations,
    tiles: Mapping[Shape, Tile],
    dtype: torch.dtype,
    device: torch.device,
) -> GemmRoutes:
    native = NativeGemm(activations)
    if backend == "native":
        return GemmRoutes(native, native)
    if reason := why_no_triton(dtype, device):
        return GemmRoutes(native, native, reason)
    tiled = TritonGemm(activations, tiles, describe_gpu(device))
    return GemmRoutes(tiled, tiled if backend == "triton" else native)
