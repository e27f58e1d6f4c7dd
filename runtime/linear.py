"""Linear layers, and the choice of GEMM for those with MXFP8 weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from servetune.kernels.gemm import gemm_dense, gemm_native, gemm_triton
from servetune.kernels.gemm_rules import default_tile
from servetune.kernels.gemm_tiles import FP8_DESIGNS, Activations, Gpu, Shape, Tile
from servetune.kernels.gemm_trial import default_tiles_fault
from servetune.kernels.launch import describe_gpu
from servetune.kernels.mxfp8 import Mxfp8, widen

Backend = Literal["auto", "native", "triton"]


@dataclass(frozen=True)
class NativeGemm:
    activations: Activations

    def __call__(self, x: torch.Tensor, weight: Mxfp8, rounded: bool = False) -> torch.Tensor:
        return gemm_native(x, weight, "bf16" if rounded else self.activations)


@dataclass(frozen=True)
class TritonGemm:
    activations: Activations
    tiles: Mapping[Shape, Tile]  # by bucket
    gpu: Gpu
    launched: dict[Shape, Tile] = field(default_factory=dict)

    def tile(self, shape: Shape) -> Tile:
        return self.tiles.get(shape.bucket()) or default_tile(shape, self.gpu)

    def __call__(self, x: torch.Tensor, weight: Mxfp8, rounded: bool = False) -> torch.Tensor:
        bucket = Shape(len(x), *weight.shape).bucket()
        if bucket not in self.launched:
            self.launched[bucket] = self.tile(bucket)
        tile = self.launched[bucket]
        ready = rounded and tile.design not in FP8_DESIGNS
        return gemm_triton(x, weight, "bf16" if ready else self.activations, tile)


Gemm = NativeGemm | TritonGemm


@dataclass(frozen=True)
class GemmRoutes:
    in_graphs: Gemm
    eager: Gemm
    fallback: str | None = None  # why the Triton kernel was wanted and could not run


def triton_obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the Triton GEMM needs a GPU"
    if dtype != torch.bfloat16:
        return "the Triton GEMM needs model.dtype=bfloat16"
    gpu = describe_gpu(device)
    # The kernels have been run on Hopper. Elsewhere they are only known to compile.
    return None if gpu.capability == 90 else default_tiles_fault(gpu, dtype, device)


def route_gemms(
    backend: Backend,
    activations: Activations,
    tiles: Mapping[Shape, Tile],
    dtype: torch.dtype,
    device: torch.device,
) -> GemmRoutes:
    native = NativeGemm(activations)
    if backend == "native":
        return GemmRoutes(native, native)
    if obstacle := triton_obstacle(dtype, device):
        return GemmRoutes(native, native, obstacle)
    tiled = TritonGemm(activations, tiles, describe_gpu(device))
    return GemmRoutes(tiled, tiled if backend == "triton" else native)


@dataclass(frozen=True)
class Linear:
    """Projections that share an input. Neighbours that are stored alike are fused into one weight."""

    weights: tuple[torch.Tensor | Mxfp8, ...]
    bias: torch.Tensor | None = None

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        """If so, the op that makes the input can round it, which saves a kernel."""
        return gemm.activations == "mxfp8" and all(isinstance(weight, Mxfp8) for weight in self.weights)

    def __call__(self, x: torch.Tensor, gemm: Gemm, rounded: bool = False) -> torch.Tensor:
        parts = [
            gemm(x, weight, rounded) if isinstance(weight, Mxfp8) else gemm_dense(x, weight)
            for weight in self.weights
        ]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return out if self.bias is None else out.add_(self.bias)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight of a single projection, widened if need be."""
        (weight,) = self.weights
        return widen(weight, dtype) if isinstance(weight, Mxfp8) else weight.to(dtype)
