"""What the launchers share: chaining kernels, and counting the parts of split work.

From Hopper on, a chained kernel starts while those before it still run (programmatic dependent launch).
It must not touch memory until `await_earlier_kernels` returns.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from servetune.kernels.launch.gpu import Gpu

_SHARED_COUNTERS = 1 << 14
_MOST_STREAMS = 80  # torch hands out 32 of each priority, in turn


@cache
def describe_gpu(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks the opt-in limit
    capability = 10 * found.major + found.minor
    return Gpu(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def chaining(device: torch.device) -> dict[str, bool]:
    """Options for the launch of a kernel that calls `await_earlier_kernels`."""
    if device.type == "cuda" and describe_gpu(device).capability >= 90:
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_earlier_kernels(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def arrival_counters(count: int, device: torch.device) -> torch.Tensor:
    """Zeros that a kernel must leave at zero. Launches share them only with others on the same stream."""
    rows, by_stream = _shared_counters(device)
    stream = torch._C._cuda_getCurrentRawStream(rows[0].device.index) if device.type == "cuda" else 0
    shared = by_stream.setdefault(stream, rows[len(by_stream) % len(rows)])
    return shared if count <= len(shared) else shared.new_zeros(count)


@cache
def _shared_counters(device: torch.device) -> tuple[tuple[torch.Tensor, ...], dict[int, torch.Tensor]]:
    """All are made at once, since a stream may first be seen while a graph is captured."""
    return torch.zeros(_MOST_STREAMS, _SHARED_COUNTERS, dtype=torch.int32, device=device).unbind(), {}


@triton.jit
def arrives_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Call it once this program's part is stored. For the last to arrive, every part is readable."""
    tl.debug_barrier()  # one thread signals for all, so every thread's store must come first
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, mask=last)
    return last
