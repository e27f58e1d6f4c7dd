"""The program that every step runs, eagerly or inside a graph."""

from dataclasses import dataclass

import torch

from servetune.runtime.batch import SlotTable
from servetune.runtime.kv import KVCache
from servetune.runtime.linear import Gemm
from servetune.runtime.models.base import Model
from servetune.runtime.sampling import Sampling, sample


@dataclass(frozen=True)
class StepResult:
    produced: torch.Tensor  # int32 [rows, 2]: a count, then that many tokens
    hidden: torch.Tensor  # [rows, hidden], what the LM head saw


@dataclass(frozen=True)
class StepProgram:
    model: Model
    kv: KVCache
    table: SlotTable
    sampling: Sampling

    def __call__(
        self, slots: torch.Tensor, query_starts: torch.Tensor, token_count: int, gemm: Gemm
    ) -> StepResult:
        """Only shapes may steer this on the host: a graph would freeze any other host value."""
        batch = self.table.batch(slots, query_starts, token_count)
        hidden = self.model.forward(batch, self.kv, gemm)[query_starts[1:] - 1]
        logits = self.model.logits(hidden, gemm)
        lengths = batch.rows.context_lengths
        if self.table.uniforms is None:
            sampled = logits.argmax(-1)
        else:
            sampled = sample(logits, self.table.uniforms[slots, lengths], self.sampling)
        return StepResult(self.table.advance(slots, lengths, sampled.int()), hidden)
