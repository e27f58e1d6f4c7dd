"""Graphs for steps that hold a prompt chunk, by token count. A short step takes longer to launch than to run.

Attention reads its rows' lengths on the device, so a graph holds the whole step and needs no cuts around it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch.nn.functional import pad

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.engine.graphs import Replays
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import upload

# Every row passes through the LM head and the drafter, in use or not. So a count has a graph for few rows,
# and others for larger batches.
_FEW_ROWS, _GROWTH = 64, 4


class PrefillShape(NamedTuple):
    tokens: int
    rows: int


def _shapes(token_counts: Sequence[int], max_batch: int) -> Iterator[PrefillShape]:
    for tokens in sorted(token_counts):
        rows = min(_FEW_ROWS, max_batch)
        yield PrefillShape(tokens, rows)
        while rows < min(tokens, max_batch):
            rows = min(_GROWTH * rows, tokens, max_batch)
            yield PrefillShape(tokens, rows)


class PrefillGraphs:
    """Unused rows hold no token. One last row, in the padding slot, takes the unused tokens."""

    def __init__(self, program: StepProgram, gemm: Gemm, token_counts: Sequence[int]) -> None:
        self._program, self._gemm = program, gemm
        self._device, self._padding_slot = program.model.device, program.table.padding_slot
        self._shapes = list(_shapes(token_counts, max_batch=self._padding_slot))
        most_rows = max((shape.rows for shape in self._shapes), default=0)
        self._slots = upload([self._padding_slot] * (most_rows + 1), self._device)
        self._starts = upload([0] * (most_rows + 1), self._device)
        self.replays = Replays(self.run_uncaptured, self._shapes, self._device)

    def shape_for(self, rows: int, tokens: int) -> PrefillShape | None:
        """The graph that serves a step, or None if the step runs eagerly."""
        return next((shape for shape in self._shapes if shape.tokens >= tokens and shape.rows >= rows), None)

    def replay(self, slots: Sequence[int], query_lengths: Sequence[int], shape: PrefillShape) -> StepResult:
        unused = shape.rows - len(slots)
        starts = [*accumulate([*query_lengths, *[0] * unused], initial=0)]
        self._slots[: shape.rows + 1] = upload([*slots, *[self._padding_slot] * (unused + 1)], self._device)
        self._starts[: shape.rows + 1] = upload(starts, self._device)
        return self.replays.run(shape) or self.run_uncaptured(shape)

    def run_uncaptured(self, shape: PrefillShape) -> StepResult:
        """What a graph holds, launched op by op on the rows of the last replay."""
        starts = pad(self._starts[: shape.rows + 1], (0, 1), value=shape.tokens)
        return self._program(self._slots[: shape.rows + 1], starts, shape.tokens, self._gemm)
