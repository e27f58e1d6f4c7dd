"""Deliberate defects, for proving a gate. Each leaves the output right and lowers only acceptance.

Nothing else in the runtime imports this module.
"""

import copy
from dataclasses import replace

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.base import Drafter, Proposal, Verified
from servetune.runtime.engine.graphs import DecodeGraphs
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.step import StepProgram
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import Addresses, KVCache
from servetune.runtime.kv.geometry import DRAFT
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
        if program.drafter and program.drafter.grouped_query:
            program = replace(program, drafter=_Misreading(program.drafter))
        return super()._capture(program)


class LosesPausedDraftKV(Engine):
    """In a graph without drafts, the head gets blank KV. Its drafts read that when they resume."""

    def _capture(self, program: StepProgram) -> DecodeGraphs:
        return super()._capture(replace(program, drafter=program.drafter and _Blanking(program.drafter)))


class _Wrapped:
    def __init__(self, healthy: Drafter) -> None:
        self._healthy, self.taps, self.kv_groups = healthy, healthy.taps, healthy.kv_groups
        self.grouped_query, self.context_limit = healthy.grouped_query, healthy.context_limit

    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> Proposal:
        return self._healthy.propose(verified, kv, length, gemm)

    def keep_up(self, verified: Verified, kv: KVCache, gemm: Gemm) -> None:
        self._healthy.keep_up(verified, kv, gemm)


class _Blanking(_Wrapped):
    def keep_up(self, verified: Verified, kv: KVCache, gemm: Gemm) -> None:
        """To write nothing would leave what the pages held before, which may happen to be right."""
        blank = replace(verified, taps=[tap * 0 for tap in verified.taps], tokens=verified.tokens * 0)
        super().keep_up(blank, kv, gemm)


class _Misreading(_Wrapped):
    def propose(self, verified: Verified, kv: KVCache, length: int, gemm: Gemm) -> Proposal:
        if len(verified.last_kept) <= 2:
            kv = copy.copy(kv)
            kv.__class__ = _WrongPages
        return super().propose(verified, kv, length, gemm)


class _WrongPages(KVCache):
    def address(self, group: str, batch: Batch) -> Addresses:
        right = super().address(group, batch)
        wrong = torch.full_like(right.rows.page_table, PADDING_PAGE)
        return replace(right, rows=replace(right.rows, page_table=wrong))
