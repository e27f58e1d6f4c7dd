"""What the device knows about each running request, and the batch that a step derives from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from servetune.runtime.scheduling.pages import PADDING_PAGE, Pool, pages_for
from servetune.runtime.scheduling.scheduler import Plan


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copies without waiting. torch keeps each pinned buffer out of use until its copy has run."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@dataclass(frozen=True)
class Batch:
    """A step's tokens, row after row. Prefill, decode and verification differ only in query length."""

    tokens: torch.Tensor
    positions: torch.Tensor
    row: torch.Tensor  # of each token
    query_starts: torch.Tensor  # [rows + 1]
    lengths: torch.Tensor  # of each row's context, this step's tokens included
    page_tables: torch.Tensor  # [pools, rows, pages]
    widest: int = 0  # the most tokens on any attention-DP rank, if they differ


class SlotTable:
    """Tokens, true lengths and pages by slot. Steps advance it on the device, with no word from the host."""

    def __init__(self, slots: int, positions: int, pools: Sequence[Pool], device: torch.device) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.padding_slot = slots
        self._device = device
        self.tokens = zeros(slots + 1, positions + 2)  # the known ones, then the drafts
        self.known = zeros(slots + 1) + 1
        self.cached = zeros(slots + 1)  # tokens whose KV is written
        self.drafts = zeros(slots + 1)  # that follow the known tokens
        widest = max(pages_for(positions, pool.page_size) for pool in pools)
        self.page_tables = zeros(len(pools), slots + 1, widest) + PADDING_PAGE

    def apply(self, plan: Plan) -> None:
        for slot, request, cached in plan.admitted:
            tokens = request.prompt + request.output
            self.tokens[slot, : len(tokens)] = upload(tokens, self._device)
            self.known[slot].fill_(len(tokens))
            self.cached[slot].fill_(cached)
        if plan.new_pages:
            pools, slots, indices, pages = upload(plan.new_pages, self._device).unbind(1)
            self.page_tables[pools, slots, indices] = pages

    def batch(self, slots: torch.Tensor, query_starts: torch.Tensor, token_count: int, widest: int) -> Batch:
        index = torch.arange(token_count, dtype=torch.int32, device=self._device)
        row = torch.searchsorted(query_starts[1:], index, right=True)
        shift = self.cached[slots] - query_starts[:-1]
        positions = index + shift[row]
        tokens, lengths = self.tokens[slots[row], positions], shift + query_starts[1:]
        tables = self.page_tables.index_select(1, slots)
        return Batch(tokens, positions, row, query_starts, lengths, tables, widest)

    def write(
        self, slots: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor
    ) -> None:
        """Writes [rows, n] tokens, in the rows where `rows` is true."""
        place = slots[:, None], positions
        self.tokens[place] = torch.where(rows[:, None], tokens, self.tokens[place])

    def advance(self, slots: torch.Tensor, known: torch.Tensor, cached: torch.Tensor) -> None:
        self.known[slots], self.cached[slots] = known, cached
        self.known[self.padding_slot].fill_(1)
        self.cached[self.padding_slot].zero_()
