"""Graphs for steps that hold a prompt chunk, by token count. A short step takes longer to launch than to run.

Attention reads its rows' lengths on the device, so a graph holds the whole step and needs no cuts around it.
"""

from collections.abc import Sequence
from itertools import accumulate

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.engine.graphs import Replays
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import upload

# Every row passes through the LM head and the drafter, in use or not.
_MOST_ROWS = 64


class PrefillGraphs:
    """Unused rows hold no token. One last row, in the padding slot, takes the unused tokens."""

    def __init__(self, program: StepProgram, gemm: Gemm, token_counts: Sequence[int]) -> None:
        self._program, self._gemm = program, gemm
        self._sizes = sorted(token_counts)
        self._device = program.model.device
        self.rows = min(program.table.padding_slot, _MOST_ROWS)
        self._slots = upload([program.table.padding_slot] * (self.rows + 1), self._device)
        self._starts = upload([0] * (self.rows + 2), self._device)
        self.replays = Replays(self.run_uncaptured, self._sizes, self._device)

    def size_for(self, rows: int, tokens: int) -> int | None:
        """The graph that serves a step, or None if the step runs eagerly."""
        fitting = (size for size in self._sizes if size >= tokens)
        return next(fitting, None) if rows <= self.rows else None

    def replay(self, slots: Sequence[int], query_lengths: Sequence[int], size: int) -> StepResult:
        unused = self.rows - len(slots)
        starts = [*accumulate([*query_lengths, *[0] * unused], initial=0)]
        self._slots[:-1] = upload([*slots, *[self._program.table.padding_slot] * unused], self._device)
        self._starts[:-1] = upload(starts, self._device)
        return self.replays.run(size) or self.run_uncaptured(size)

    def run_uncaptured(self, size: int) -> StepResult:
        """What a graph holds, launched op by op on the rows of the last replay."""
        self._starts[-1:].fill_(size)
        return self._program(self._slots, self._starts, size, self._gemm)
