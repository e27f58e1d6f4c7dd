"""Linear layers and embeddings, and the choice of GEMM for quantised weights and for experts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from servetune.kernels.bench.gemm_trial import default_tiles_fault
from servetune.kernels.formats.matrix import Matrix, format_of, widened
from servetune.kernels.formats.mxfp8 import Mxfp8, round_trip
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.fused.routing import Groups
from servetune.kernels.gemm.dense import gemm_dense, gemm_native, gemm_triton
from servetune.kernels.gemm.grouped import grouped_reference, grouped_triton, nvfp4_native
from servetune.kernels.gemm.grouped_rules import FLOAT32_TILE
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import FP8_DESIGNS, Activations, Gpu, Shape, Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.runtime.parallel.layout import Cut
from servetune.runtime.parallel.ranks import Ranks

Backend = Literal["auto", "native", "triton"]


@dataclass(frozen=True)
class NativeGemm:
    activations: Activations

    def __call__(self, x: torch.Tensor, weight: Mxfp8 | Nvfp4, rounded: bool = False) -> torch.Tensor:
        if isinstance(weight, Nvfp4):
            return nvfp4_native(x, weight)
        return gemm_native(x, weight, "bf16" if rounded else self.activations)


@dataclass(frozen=True)
class TritonGemm:
    activations: Activations
    tiles: Mapping[Shape, Tile]  # by bucket
    gpu: Gpu
    launched: dict[Shape, Tile] = field(default_factory=dict)

    def tile(self, shape: Shape) -> Tile:
        return self.tiles.get(shape.bucket()) or default_tile(shape, self.gpu)

    def launching(self, shape: Shape) -> Tile:
        if (bucket := shape.bucket()) not in self.launched:
            self.launched[bucket] = self.tile(bucket)
        return self.launched[bucket]

    def __call__(self, x: torch.Tensor, weight: Mxfp8 | Nvfp4, rounded: bool = False) -> torch.Tensor:
        if isinstance(weight, Nvfp4):
            return grouped_triton(
                x, weight, None, self.launching(Shape(len(x), weight.shape[0], weight.shape[1], "nvfp4"))
            )
        tile = self.launching(Shape(len(x), *weight.shape))
        ready = rounded and tile.design not in FP8_DESIGNS
        return gemm_triton(x, weight, "bf16" if ready else self.activations, tile)


Gemm = NativeGemm | TritonGemm


def tile_on_gpu(gemm: Gemm, shape: Shape, device: torch.device) -> Tile | None:
    """None for the vendor's GEMM. That would need every expert widened, so experts get our default tile."""
    if isinstance(gemm, TritonGemm):
        return gemm.tile(shape)
    return default_tile(shape, describe_gpu(device)) if shape.experts else None


def expert_gemm(gemm: Gemm, x: torch.Tensor, weight: Matrix, groups: Groups, shape: Shape) -> torch.Tensor:
    x = round_trip(x) if gemm.activations == shape.weights == "mxfp8" else x
    if not x.is_cuda:
        return grouped_reference(x, weight, groups)
    if isinstance(gemm, TritonGemm):
        return grouped_triton(x, weight, groups, gemm.launching(shape))
    tile = tile_on_gpu(gemm, shape, x.device) if x.dtype == torch.bfloat16 else None
    return grouped_triton(x, weight, groups, tile or FLOAT32_TILE)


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

    weights: tuple[Matrix, ...]
    bias: torch.Tensor | None = None
    combine: Callable[[torch.Tensor], torch.Tensor] | None = None  # with the other ranks' products

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        """If so, the op that makes the input can round it, which saves a kernel."""
        return gemm.activations == "mxfp8" and all(isinstance(weight, Mxfp8) for weight in self.weights)

    def __call__(self, x: torch.Tensor, gemm: Gemm, rounded: bool = False) -> torch.Tensor:
        parts = [
            gemm_dense(x, weight) if isinstance(weight, torch.Tensor) else gemm(x, weight, rounded)
            for weight in self.weights
        ]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        out = self.combine(out) if self.combine else out
        return out if self.bias is None else out.add_(self.bias)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight of a single projection, widened if need be."""
        (weight,) = self.weights
        return widened(weight, dtype)

    def gemms(self) -> Iterator[Shape]:
        quantized = (weight for weight in self.weights if not isinstance(weight, torch.Tensor))
        return (Shape(1, weight.shape[0], weight.shape[1], format_of(weight)) for weight in quantized)


@dataclass(frozen=True)
class Embedding:
    rows: torch.Tensor
    own: Cut
    ranks: Ranks

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.own.size == self.own.whole:
            return self.rows.index_select(0, tokens)
        local = tokens - self.own.start
        nearest = local.clamp(0, self.own.size - 1)
        return self.ranks.sum(self.rows.index_select(0, nearest) * (nearest == local)[:, None])


def joined_logits(ranks: Ranks, vocabulary: int, own: torch.Tensor) -> torch.Tensor:
    missing = -(-vocabulary // ranks.layout.tp) - own.shape[1]
    stacked = ranks.gather(torch.nn.functional.pad(own, (0, missing)) if missing else own)
    return stacked.transpose(0, 1).flatten(1)[:, :vocabulary]
