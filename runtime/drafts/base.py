"""What the engine needs from a drafter. The accept rule is the engine's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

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

    batch: Batch
    taps: list[torch.Tensor]
    last_kept: torch.Tensor  # of each row, as an index into the batch
    kept_lengths: torch.Tensor  # of each row's context, up to that token
    tokens: torch.Tensor  # by slot and position
    slots: torch.Tensor
    known: torch.Tensor  # how many tokens each row has now

    def shifted_batch(self) -> Batch:
        """Each token is the one that follows its position."""
        batch = self.batch
        return replace(batch, tokens=self.tokens[self.slots[batch.row], batch.positions + 1])


class Proposal(NamedTuple):
    tokens: torch.Tensor  # int32 [rows, length] target token ids
    counts: torch.Tensor  # int32 [rows]: how many of them are drafts


class Drafter(Protocol):
    taps: tuple[int, ...]  # the target layers whose input it reads
    kv_groups: Mapping[str, KVGeometry]
    grouped_query: bool
    context_limit: int  # the positions that it was trained for

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> Proposal:
        """It may write KV up to `length` past the kept lengths."""

    def keep_up(self, verified: Verified, kv: KVCache, gemm: Gemm) -> None:
        """In a step without drafts, it writes the KV that later drafts will read."""


# For one rank's placement: the KV groups, and the bytes of the weights.
DrafterOutline = Callable[[Placement], tuple[Mapping[str, KVGeometry], int]]


class DrafterModule(Protocol):
    """`target_config` is a transformers config. Both raise BadInput for a drafter that does not suit it."""

    def load(self, spec: DraftSpec, target: Model, target_config: Any) -> Drafter: ...

    def outline(self, spec: DraftSpec, target_config: Any) -> DrafterOutline:
        """What the drafter would take. No weight is read."""


def drafter_module(spec: DraftSpec) -> DrafterModule:
    return cast(DrafterModule, import_module(DRAFTERS[spec.name]))
