"""Deliberate defects, for proving a gate. Each leaves the output right and lowers only acceptance.

Nothing else in the runtime imports this module.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.base import Drafter, Verified
from servetune.runtime.engine.graphs import DecodeGraphs
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.step import StepProgram
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import Addresses, KVCache
from servetune.runtime.kv.geometry import DRAFT, KVGeometry
from servetune.runtime.scheduling.pages import PADDING_PAGE


class DropsDraftKV(GenerationRole):
    """The prompt's draft KV is lost in the handoff."""

    def _received(self, payload: torch.Tensor) -> torch.Tensor:
        layout, damaged = self._engine.payload_layout, payload.clone()
        if DRAFT in layout.whole:
            layout.parts(damaged, len(payload) // layout.payload_bytes(1))[DRAFT].zero_()
        return damaged


class ReusesStaleDraftPages(Engine):
    """The prefix cache reuses a page whose last draft slot was made for another next token."""

    def _cache_lookahead(self, drafter: Drafter | None) -> int:
        return 0


class MisreadsInSmallGraphs(Engine):
    """In graphs of size 1 and 2, a GQA head reads the wrong KV pages. Meant for the generation role."""

    def _capture(self, program: StepProgram) -> DecodeGraphs:
        drafter = program.drafter
        if drafter and drafter.grouped_query:
            misreading = _Misreading(
                drafter, drafter.taps, drafter.kv_groups, drafter.grouped_query, drafter.context_limit
            )
            program = replace(program, drafter=misreading)
        return super()._capture(program)


@dataclass
class _Misreading:
    healthy: Drafter
    taps: tuple[int, ...]
    kv_groups: Mapping[str, KVGeometry]
    grouped_query: bool
    context_limit: int

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> torch.Tensor:
        if len(verified.last_kept) <= 2:
            kv = copy.copy(kv)
            kv.__class__ = _WrongPages
        return self.healthy.propose(verified, kv, length, gemm)


class _WrongPages(KVCache):
    def address(self, group: str, batch: Batch) -> Addresses:
        right = super().address(group, batch)
        wrong = torch.full_like(right.rows.page_table, PADDING_PAGE)
        return replace(right, rows=replace(right.rows, page_table=wrong))
