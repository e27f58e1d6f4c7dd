"""What the engine needs from a drafter. The accept rule is the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.linear.layers import Gemm


@dataclass(frozen=True)
class Verified:
    """A step after its verification. A row's tokens past its last kept one are to be ignored."""

    batch: Batch  # each token is the one that follows its position
    taps: list[torch.Tensor]
    last_kept: torch.Tensor  # of each row, as an index into the batch
    kept_lengths: torch.Tensor  # of each row's context, up to that token


class Drafter(Protocol):
    taps: tuple[int, ...]  # the target layers whose input it reads
    kv_groups: Mapping[str, KVGeometry]
    grouped_query: bool

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> torch.Tensor:
        """int32 [rows, length] target token ids. It may write KV up to `length` past the kept lengths."""
