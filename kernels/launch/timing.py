"""Capturing CUDA graphs, and timing work the way a decode step runs it: by replay."""

import math
import statistics
from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Runs `work` once, so that compilation and lazy set-up stay out of the graph, then captures it.

    `torch.cuda.graph` would also empty the allocator's cache, which costs more than a tile trial.
    """
    stream = _capture_stream(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        stream.synchronize()
        graph.capture_begin(pool=pool)
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures: cuBLAS keeps a workspace per stream, and a pool reuses memory per stream."""
    return torch.cuda.Stream(device)


def device_ms(work: Callable[[], object], repeats: int) -> float:
    """The median device time of `work`. A first, untimed call lets the host run ahead of the GPU."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    median = statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats))
    if not (math.isfinite(median) and median > 0):
        raise RuntimeError(f"the device reported a time of {median} ms")
    return median


def copy_bytes_per_ms(device: torch.device) -> float:
    """Of a copy that is far larger than the L2 cache, reads and writes together."""
    source = torch.randn(1 << 28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_ms(lambda: target.copy_(source), 9)
