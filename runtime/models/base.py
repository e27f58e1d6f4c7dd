"""What the engine needs from an architecture."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.linear.layers import Embedding, Linear
from servetune.runtime.parallel.ranks import Ranks


class Model(Protocol):
    dtype: torch.dtype
    device: torch.device
    ranks: Ranks
    kv_groups: Mapping[str, KVGeometry]  # with the heads of all ranks
    embedding: Embedding
    head: Linear

    def forward(
        self,
        batch: Batch,
        kv: KVCache,
        gemm: Gemm,
        taps: Sequence[int] = (),
        wanted: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Each token's final, normed hidden state, and its residual stream as it enters the `taps` layers.

        With `wanted`, the hidden states are only those of the tokens that it lists.
        """

    def gemms(self) -> Counter[Shape]:
        """Those of one step that take a tile, at M=1."""
