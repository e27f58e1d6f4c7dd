"""Drafts from a request's own tokens. It needs no weights and no KV, and so suits every model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from servetune.kernels.fused.ngram import look_up
from servetune.kernels.fused.penalties import History
from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.drafts.base import DrafterOutline, Proposal, Verified
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.models.base import Model


def load(spec: DraftSpec, target: Model, target_config: Any) -> "NGram":
    return NGram(*spec.match_lengths)


def outline(spec: DraftSpec, target_config: Any) -> DrafterOutline:
    return lambda _: ({}, 0)


@dataclass
class NGram:
    shortest: int
    longest: int
    taps: tuple[int, ...] = ()
    kv_groups: Mapping[str, KVGeometry] = field(default_factory=dict)
    grouped_query: bool = False
    context_limit: int = sys.maxsize

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> Proposal:
        history = History(verified.tokens, verified.slots, verified.known)
        return Proposal(*look_up(history, self.shortest, self.longest, length))

    def keep_up(self, verified: Verified, kv: KVCache, gemm: Gemm) -> None:
        pass
