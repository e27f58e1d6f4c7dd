"""Graphs for steps that hold a prompt chunk, by token count. A short step takes longer to launch than to run.

Attention reads its rows' lengths on the device, so a graph holds the whole step and needs no cuts around it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch.nn.functional import pad

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.engine.graphs import Replays
from servetune.runtime.engine.spec import EngineSettings
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import upload
from servetune.runtime.scheduling.draft_schedule import decode_shapes

# Every row passes through the LM head and the drafter, in use or not. So a count has a graph for few rows,
# and others for larger batches.
_FEW_ROWS, _GROWTH = 64, 4


class PrefillShape(NamedTuple):
    tokens: int
    rows: int
    drafts: int


def _shapes(settings: EngineSettings) -> Iterator[PrefillShape]:
    """As at decode, a graph holds one draft length, so that a step with few drafts does not pay for many."""
    max_batch = settings.max_batch
    for tokens in sorted(settings.prefill_graphs):
        sizes = [min(_FEW_ROWS, max_batch)]
        while sizes[-1] < min(tokens, max_batch):
            sizes.append(min(_GROWTH * sizes[-1], tokens, max_batch))
        for rows, drafts in decode_shapes(settings.lengths_by_batch, sizes, True, max_batch):
            yield PrefillShape(tokens, rows, drafts)


class PrefillGraphs:
    """Unused rows hold no token. One last row, in the padding slot, takes the unused tokens."""

    def __init__(self, program: StepProgram, gemm: Gemm, settings: EngineSettings) -> None:
        self._program, self._gemm = program, gemm
        self._device, self._padding_slot = program.model.device, program.table.padding_slot
        self._shapes = list(_shapes(settings))
        most_rows = max((shape.rows for shape in self._shapes), default=0)
        self._slots = upload([self._padding_slot] * (most_rows + 1), self._device)
        self._starts = upload([0] * (most_rows + 1), self._device)
        self.replays = Replays(self.run_uncaptured, self._shapes, self._device)

    def shape_for(self, rows: int, tokens: int, drafts: int) -> PrefillShape | None:
        """The graph that serves a step, or None if the step runs eagerly."""
        fitting = (shape for shape in self._shapes if shape.tokens >= tokens and shape.rows >= rows)
        return next((shape for shape in fitting if shape.drafts == drafts), None)

    def replay(self, slots: Sequence[int], query_lengths: Sequence[int], shape: PrefillShape) -> StepResult:
        unused = shape.rows - len(slots)
        starts = [*accumulate([*query_lengths, *[0] * unused], initial=0)]
        self._slots[: shape.rows + 1] = upload([*slots, *[self._padding_slot] * (unused + 1)], self._device)
        self._starts[: shape.rows + 1] = upload(starts, self._device)
        return self.replays.run(shape) or self.run_uncaptured(shape)

    def run_uncaptured(self, shape: PrefillShape) -> StepResult:
        """What a graph holds, launched op by op on the rows of the last replay."""
        starts = pad(self._starts[: shape.rows + 1], (0, 1), value=shape.tokens)
        program = replace(self._program, draft_length=shape.drafts)
        return program(self._slots[: shape.rows + 1], starts, shape.tokens, self._gemm)
