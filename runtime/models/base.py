"""What the engine needs from an architecture."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch

from servetune.kernels.mxfp8 import Mxfp8
from servetune.runtime.batch import Batch
from servetune.runtime.kv import KVCache, KVGeometry
from servetune.runtime.linear import Gemm, Linear


class Model(Protocol):
    dtype: torch.dtype
    device: torch.device
    kv_groups: Mapping[str, KVGeometry]

    def forward(self, batch: Batch, kv: KVCache, gemm: Gemm) -> torch.Tensor:
        """The final, normed hidden state of every token."""

    def logits(self, hidden: torch.Tensor, gemm: Gemm) -> torch.Tensor: ...

    def linears(self) -> Iterator[Linear]: ...


def mxfp8_shapes(model: Model) -> Counter[tuple[int, int]]:
    """How many MXFP8 GEMMs of each (N, K) one step runs."""
    weights = (weight for linear in model.linears() for weight in linear.weights)
    return Counter((w.shape[0], w.shape[1]) for w in weights if isinstance(w, Mxfp8))
