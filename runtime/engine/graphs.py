"""Decode graphs for a list of batch sizes. On the CPU the same padded program runs in place of a replay."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.kernels.launch.timing import capture
from servetune.runtime.engine.spec import EngineSettings
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import upload
from servetune.runtime.scheduling.draft_schedule import DecodeShape

_Size = TypeVar("_Size")


@dataclass(frozen=True)
class Footprint:
    """What one graph takes."""

    scratch_bytes: int = 0  # while it runs, in the pool that all share
    result_bytes: int = 0
    capture_s: float = 0.0  # without the warm-up run, which may compile


class Replays(Generic[_Size]):
    """A graph of `work` for each size. They share a pool, so a result holds until the next run of any."""

    def __init__(
        self, work: Callable[[_Size], StepResult], sizes: Sequence[_Size], device: torch.device
    ) -> None:
        """`sizes` runs from the least work to the most."""
        self._graphs: dict[_Size, torch.cuda.CUDAGraph] = {}
        self._results: dict[_Size, StepResult] = {}
        self.footprints = dict.fromkeys(sizes, Footprint())
        self.pool_bytes = 0
        # With what the driver took. It keeps that for later graphs, so this depends on what ran before.
        self.added_bytes = 0
        if device.type == "cuda" and sizes:
            free, pool = _free_bytes(), torch.cuda.graph_pool_handle()
            for size in reversed(sizes):  # so that the others fit in the largest one's memory
                self._capture(work, size, pool)
            segments = torch.cuda.memory_snapshot()
            self.pool_bytes = sum(s["total_size"] for s in segments if s["segment_pool_id"] == pool)
            self.added_bytes = max(free - _free_bytes(), self.pool_bytes)

    def run(self, size: _Size) -> StepResult | None:
        """None on the CPU, which has no graphs."""
        if size in self._graphs:
            self._graphs[size].replay()
        return self._results.get(size)

    def _capture(self, work: Callable[[_Size], StepResult], size: _Size, pool: object) -> None:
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
    def __init__(self, program: StepProgram, gemm: Gemm, settings: EngineSettings) -> None:
        self._gemm, self._settings = gemm, settings
        self._sizes = sorted(settings.graph_sizes)
        self._device, self._padding_slot = program.model.device, program.table.padding_slot
        largest, shapes = max(self._sizes, default=0), settings.decode_shapes
        lengths = {shape.drafts for shape in shapes}
        self._programs = {length: replace(program, draft_length=length) for length in lengths}
        self._slots = upload([self._padding_slot] * largest, self._device)
        self._query_starts = {n: upload(range(largest + 1), self._device) * (1 + n) for n in lengths}
        self.replays = Replays(self._run, sorted(shapes, key=lambda shape: shape.tokens), self._device)

    def size_for(self, batch: int) -> int | None:
        """The graph that serves a batch, or None if the batch runs eagerly."""
        size = next((size for size in self._sizes if size >= batch), None)
        return size if self._settings.padding or size == batch else None

    def replay(self, slots: Sequence[int], size: int, drafts: int | None = None) -> StepResult:
        """The result has `size` rows. By default it drafts as many as the largest batch of that size does."""
        self._slots[:size] = upload([*slots, *[self._padding_slot] * (size - len(slots))], self._device)
        shape = self._shape(size, drafts)
        return self.replays.run(shape) or self._run(shape)

    def run_uncaptured(self, size: int, drafts: int | None = None) -> StepResult:
        """What a graph holds, launched op by op on the slots of the last replay."""
        return self._run(self._shape(size, drafts))

    def _shape(self, size: int, drafts: int | None) -> DecodeShape:
        return DecodeShape(size, self._settings.drafts_at(size) if drafts is None else drafts)

    def _run(self, shape: DecodeShape) -> StepResult:
        rows = self._slots[: shape.size], self._query_starts[shape.drafts][: shape.size + 1]
        return self._programs[shape.drafts](*rows, shape.tokens, self._gemm)
