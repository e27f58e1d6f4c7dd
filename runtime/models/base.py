"""What the engine needs from an architecture."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch

from servetune.kernels.mxfp8 import Mxfp8
from servetune.runtime.batch import Batch
from servetune.runtime.kv import KVCache
from servetune.runtime.kv_geometry import KVGeometry
from servetune.runtime.linear import Gemm, Linear


class Model(Protocol):
    dtype: torch.dtype
    device: torch.device
    kv_groups: Mapping[str, KVGeometry]
    embedding: torch.Tensor
    head: Linear

    def forward(
        self, batch: Batch, kv: KVCache, gemm: Gemm, taps: Sequence[int] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Each token's final, normed hidden state, and its residual stream as it enters the `taps` layers."""

    def linears(self) -> Iterator[Linear]: ...


def mxfp8_shapes(model: Model) -> Counter[tuple[int, int]]:
    """How many MXFP8 GEMMs of each (N, K) one step runs."""
    weights = (weight for linear in model.linears() for weight in linear.weights)
    return Counter((w.shape[0], w.shape[1]) for w in weights if isinstance(w, Mxfp8))
