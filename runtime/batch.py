"""What the device knows about each running request, and the batch that a step derives from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from servetune.kernels.attention import PagedRows
from servetune.runtime.pages import PADDING_PAGE, pages_for
from servetune.runtime.scheduler import Plan


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copies without waiting. torch keeps each pinned buffer out of use until its copy has run."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@dataclass(frozen=True)
class Batch:
    """A step's tokens, row after row. Prefill and decode differ only in their rows' query lengths."""

    tokens: torch.Tensor
    positions: torch.Tensor
    pages: torch.Tensor  # where each token's KV goes
    page_offsets: torch.Tensor
    rows: PagedRows


class SlotTable:
    """Tokens, true lengths and pages by slot. Steps advance it on the device, with no word from the host."""

    def __init__(self, slots: int, context: int, page_size: int, sampled: bool, device: torch.device) -> None:
        def table(*shape: int, fill: int = 0) -> torch.Tensor:
            return torch.full((slots + 1, *shape), fill, dtype=torch.int32, device=device)

        self.padding_slot = slots
        self._page_size = page_size
        self._device = device
        self.tokens = table(context + 1)
        self.known = table()  # tokens in `tokens`
        self.cached = table()  # tokens whose KV is written
        self.page_table = table(pages_for(context, page_size), fill=PADDING_PAGE)
        # One draw per position, so that batching and preemption cannot change a request's samples.
        self.uniforms = table(context + 1).float() if sampled else None

    def apply(self, plan: Plan) -> None:
        for slot, request in plan.admitted:
            tokens = request.prompt + request.output
            self.tokens[slot, : len(tokens)] = upload(tokens, self._device)
            self.known[slot].fill_(len(tokens))
            self.cached[slot].zero_()
            if self.uniforms is not None:
                draws = np.random.default_rng(request.seed).random(request.longest, dtype=np.float32)
                self.uniforms[slot, : request.longest] = upload(draws, self._device, torch.float32)
        if plan.new_pages:
            slots, indices, pages = upload(plan.new_pages, self._device).unbind(1)
            self.page_table[slots, indices] = pages

    def batch(self, slots: torch.Tensor, query_starts: torch.Tensor, token_count: int) -> Batch:
        index = torch.arange(token_count, dtype=torch.int32, device=self._device)
        row = torch.searchsorted(query_starts[1:], index, right=True)
        shift = self.cached[slots] - query_starts[:-1]
        positions, slot = index + shift[row], slots[row]
        return Batch(
            tokens=self.tokens[slot, positions],
            positions=positions,
            pages=self.page_table[slot, positions // self._page_size],
            page_offsets=positions % self._page_size,
            rows=PagedRows(query_starts, shift + query_starts[1:], self.page_table[slots]),
        )

    def advance(self, slots: torch.Tensor, lengths: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
        """Returns [rows, 2]: how many tokens each row produced, then the token. Mid-prompt, that is none."""
        known = self.known[slots]
        produced = lengths == known
        self.tokens[slots, lengths] = torch.where(produced, sampled, self.tokens[slots, lengths])
        self.known[slots] = known + produced
        self.cached[slots] = lengths
        self.cached[self.padding_slot].zero_()
        return torch.stack([produced.int(), sampled], dim=1)
