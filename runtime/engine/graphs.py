"""Decode graphs for a list of batch sizes. On the CPU the same padded program runs in place of a replay."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.kernels.launch.timing import capture
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import upload


@dataclass(frozen=True)
class Footprint:
    """What one graph takes."""

    scratch_bytes: int = 0  # while it runs, in the pool that all share
    result_bytes: int = 0
    capture_s: float = 0.0  # without the warm-up run, which may compile


class Replays:
    """A graph of `work` for each size. They share a pool, so a result holds until the next run of any."""

    def __init__(self, work: Callable[[int], StepResult], sizes: Sequence[int], device: torch.device) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._results: dict[int, StepResult] = {}
        self.footprints = dict.fromkeys(sizes, Footprint())
        self.pool_bytes = 0
        # With what the driver took. It keeps that for later graphs, so this depends on what ran before.
        self.added_bytes = 0
        if device.type == "cuda" and sizes:
            free, pool = _free_bytes(), torch.cuda.graph_pool_handle()
            for size in sorted(sizes, reverse=True):  # so that the others fit in the largest one's memory
                self._capture(work, size, pool)
            segments = torch.cuda.memory_snapshot()
            self.pool_bytes = sum(s["total_size"] for s in segments if s["segment_pool_id"] == pool)
            self.added_bytes = max(free - _free_bytes(), self.pool_bytes)

    def run(self, size: int) -> StepResult | None:
        """None on the CPU, which has no graphs."""
        if size in self._graphs:
            self._graphs[size].replay()
        return self._results.get(size)

    def _capture(self, work: Callable[[int], StepResult], size: int, pool: object) -> None:
        started, held = 0.0, 0

        def run() -> None:
            nonlocal started, held
            self._results.pop(size, None)
            torch.cuda.reset_peak_memory_stats()
            started, held = time.perf_counter(), torch.cuda.memory_allocated()
            self._results[size] = work(size)

        self._graphs[size] = capture(run, pool)
        self._graphs[size].replay()  # the first replay uploads the graph, and no request should pay for it
        after = torch.cuda.memory_allocated()
        scratch = torch.cuda.max_memory_allocated() - after
        self.footprints[size] = Footprint(scratch, after - held, time.perf_counter() - started)


def _free_bytes() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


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
        self.replays = Replays(self.run_uncaptured, sizes, self._device)

    def size_for(self, batch: int) -> int | None:
        """The graph that serves a batch, or None if the batch runs eagerly."""
        size = next((size for size in self._sizes if size >= batch), None)
        return size if self._padding or size == batch else None

    def replay(self, slots: Sequence[int], size: int) -> StepResult:
        """The result has `size` rows."""
        padded = [*slots, *[self._program.table.padding_slot] * (size - len(slots))]
        self._slots[:size] = upload(padded, self._device)
        return self.replays.run(size) or self.run_uncaptured(size)

    def run_uncaptured(self, size: int) -> StepResult:
        """What a graph holds, launched op by op on the slots of the last replay."""
        rows = self._slots[:size], self._query_starts[: size + 1]
        return self._program(*rows, size * self._query_length, self._gemm)
