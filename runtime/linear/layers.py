"""Linear layers and embeddings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.formats.fp8_input import Fp8Input, quantize_input
from servetune.kernels.formats.matrix import Matrix, format_of, widened
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.dense import gemm_dense
from servetune.kernels.gemm.routes import Gemm
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.parallel.layout import Cut
from servetune.runtime.parallel.ranks import Ranks

Input = torch.Tensor | Fp8Input  # the second only for a layer that has an `fp8_scaling`


@dataclass(frozen=True)
class Linear:
    """Projections that share an input. Neighbours that are stored alike are fused into one weight."""

    weights: tuple[Matrix, ...]
    bias: torch.Tensor | None = None
    combine: Callable[[torch.Tensor], torch.Tensor] | None = None  # with the other ranks' products

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        """If so, the op that makes the input can round it, which saves a kernel."""
        return gemm.activations == "mxfp8" and all(isinstance(weight, Mxfp8) for weight in self.weights)

    @property
    def fp8_scaling(self) -> Scaling | None:
        """With one, the op that makes the input can quantise it, which saves a kernel."""
        first, *others = self.weights
        return first.scaling if isinstance(first, Fp8) and not others else None

    def __call__(self, x: Input, gemm: Gemm, rounded: bool = False) -> torch.Tensor:
        parts = [_product(x, weight, gemm, rounded) for weight in self.weights]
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


def _product(x: Input, weight: Matrix, gemm: Gemm, rounded: bool) -> torch.Tensor:
    if isinstance(weight, Fp8):
        return gemm.in_fp8(x if isinstance(x, Fp8Input) else quantize_input(x, weight.scaling), weight)
    assert isinstance(x, torch.Tensor)
    return gemm_dense(x, weight) if isinstance(weight, torch.Tensor) else gemm(x, weight, rounded)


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
