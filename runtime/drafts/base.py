"""What the engine needs from a drafter. The accept rule is the engine's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.drafts.table import DRAFTERS, DraftSpec
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.models.base import Model
from servetune.runtime.weights.shards import Placement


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
    context_limit: int  # the positions that it was trained for

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> torch.Tensor:
        """int32 [rows, length] target token ids. It may write KV up to `length` past the kept lengths."""


# For one rank's placement: the KV groups, and the bytes of the weights.
DrafterOutline = Callable[[Placement], tuple[Mapping[str, KVGeometry], int]]


class DrafterModule(Protocol):
    """`target_config` is a transformers config. Both raise BadInput for a drafter that does not suit it."""

    def load(self, spec: DraftSpec, target: Model, target_config: Any) -> Drafter: ...

    def outline(self, spec: DraftSpec, target_config: Any) -> DrafterOutline:
        """What the drafter would take. No weight is read."""


def drafter_module(spec: DraftSpec) -> DrafterModule:
    return cast(DrafterModule, import_module(DRAFTERS[spec.name]))
