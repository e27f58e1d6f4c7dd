"""Decode graphs for a list of batch sizes. On the CPU the same padded program runs in place of a replay."""

from collections.abc import Callable, Sequence

import torch

from servetune.kernels.timing import capture
from servetune.runtime.batch import upload
from servetune.runtime.linear import Gemm
from servetune.runtime.step import StepProgram, StepResult


class Replays:
    """A graph of `work` for each size. They share a pool, so a result holds until the next run of any."""

    def __init__(self, work: Callable[[int], StepResult], sizes: Sequence[int], device: torch.device) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._results: dict[int, StepResult] = {}
        if device.type == "cuda":
            pool = torch.cuda.graph_pool_handle()
            for size in sorted(sizes, reverse=True):  # so that the others fit in the largest one's memory
                self._capture(work, size, pool)

    def run(self, size: int) -> StepResult | None:
        """None on the CPU, which has no graphs."""
        if size in self._graphs:
            self._graphs[size].replay()
        return self._results.get(size)

    def _capture(self, work: Callable[[int], StepResult], size: int, pool: object) -> None:
        def run() -> None:
            self._results[size] = work(size)

        self._graphs[size] = capture(run, pool)
        self._graphs[size].replay()  # the first replay uploads the graph, and no request should pay for it


class DecodeGraphs:
    def __init__(self, program: StepProgram, gemm: Gemm, sizes: Sequence[int], padding: bool) -> None:
        self._program = program
        self._gemm = gemm
        self._sizes = sorted(sizes)
        self._padding = padding
        self._device = program.model.device
        self._query_length = 1 + program.draft_length
        largest = max(sizes, default=0)
        self._slots = upload([program.table.padding_slot] * largest, self._device)
        self._query_starts = upload(range(largest + 1), self._device) * self._query_length
        self._replays = Replays(self.run_uncaptured, sizes, self._device)

    def size_for(self, batch: int) -> int | None:
        """The graph that serves a batch, or None if the batch runs eagerly."""
        size = next((size for size in self._sizes if size >= batch), None)
        return size if self._padding or size == batch else None

    def replay(self, slots: Sequence[int], size: int) -> StepResult:
        """The result has `size` rows."""
        padded = [*slots, *[self._program.table.padding_slot] * (size - len(slots))]
        self._slots[:size] = upload(padded, self._device)
        return self._replays.run(size) or self.run_uncaptured(size)

    def run_uncaptured(self, size: int) -> StepResult:
        """What a graph holds, launched op by op on the slots of the last replay."""
        rows = self._slots[:size], self._query_starts[: size + 1]
        return self._program(*rows, size * self._query_length, self._gemm)
