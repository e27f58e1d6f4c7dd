"""The program that every step runs, eagerly or inside a graph. Plain decode is speculation with no drafts."""

from dataclasses import dataclass

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.drafts.base import Drafter, Verified
from servetune.runtime.engine.sampling import Sampler
from servetune.runtime.kv.batch import SlotTable
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.models.base import Model


@dataclass(frozen=True)
class StepResult:
    produced: torch.Tensor  # int32 [rows, 2 + draft length]: a count, then that many tokens
    hidden: torch.Tensor  # [rows, 1 + draft length, hidden], what the LM head saw
    every_hidden: torch.Tensor | None = None  # [tokens, hidden], if a prompt is scored
    drafted: torch.Tensor | None = None  # int32 [rows]: the drafts that were verified, if any can be


@dataclass(frozen=True)
class StepProgram:
    model: Model
    kv: KVCache
    table: SlotTable
    sampler: Sampler | None
    drafter: Drafter | None
    draft_length: int

    def __call__(
        self,
        slots: torch.Tensor,
        query_starts: torch.Tensor,
        token_count: int,
        gemm: Gemm,
        widest: int = 0,
        keeps_every_hidden: bool = False,
    ) -> StepResult:
        """Only shapes may steer this on the host: a graph would freeze any other host value."""
        table = self.table
        batch = table.batch(slots, query_starts, token_count, widest)
        known = table.known[slots]
        extra = batch.lengths - known  # the positions for drafts; negative in the middle of a prompt
        offsets = torch.arange(1 + self.draft_length, dtype=torch.int32, device=slots.device)
        last = query_starts[1:] - 1
        first = last - extra.clamp(min=0)
        wanted = torch.minimum(first[:, None] + offsets, last[:, None])

        tapped = self.drafter.taps if self.drafter else ()
        hidden, taps = self.model.forward(
            batch, self.kv, gemm, tapped, None if keeps_every_hidden else wanted.flatten()
        )
        scored = hidden[wanted] if keeps_every_hidden else hidden.unflatten(0, wanted.shape)
        positions = known[:, None] + offsets
        chosen = self._choose(scored, slots, positions, gemm)

        # A draft d stands if the target chose it too. At a temperature that happens with probability p(d),
        # and otherwise the choice follows p without d: rejection sampling, for drafts taken by argmax.
        drafts = table.tokens[slots[:, None], positions[:, :-1]]
        drafted = torch.minimum(extra, table.drafts[slots]) if self.draft_length else extra
        agreed = (chosen[:, :-1] == drafts) & (offsets[:-1] < drafted[:, None])
        accepted = agreed.cumprod(1).sum(1, dtype=torch.int32)
        produces = extra >= 0
        count = produces * (accepted + 1)
        table.write(slots, positions, chosen, produces)
        cached = torch.where(produces, known + accepted, batch.lengths)
        known = known + count
        table.advance(slots, known, cached)

        if self.drafter:
            verified = Verified(batch, taps, first + accepted, cached, table.tokens, slots, known)
            self._draft(self.drafter, verified, offsets[:-1], gemm)
        produced = torch.cat([count[:, None], chosen], dim=1)
        every_hidden = hidden if keeps_every_hidden else None
        return StepResult(produced, scored, every_hidden, drafted if self.draft_length else None)

    def _draft(self, drafter: Drafter, verified: Verified, offsets: torch.Tensor, gemm: Gemm) -> None:
        table, slots = self.table, verified.slots
        if not self.draft_length:
            drafter.keep_up(verified, self.kv, gemm)
            table.drafts[slots] = torch.zeros_like(slots)
            return
        proposal = drafter.propose(verified, self.kv, self.draft_length, gemm)
        # Also in rows that produce nothing, since a request that resumes stops one token short.
        table.tokens[slots[:, None], verified.known[:, None] + offsets] = proposal.tokens
        table.drafts[slots] = proposal.counts

    def _choose(
        self, hidden: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, gemm: Gemm
    ) -> torch.Tensor:
        logits = self.model.head(hidden.flatten(0, 1), gemm)
        tokens = self.sampler.choose(logits, slots, positions) if self.sampler else logits.argmax(-1)
        return tokens.int().view(positions.shape)
