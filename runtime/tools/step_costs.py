"""What a decode step costs at each graph size, on the KV of real prompts."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

from servetune.kernels.launch.timing import device_ms
from servetune.runtime.engine.loop import Engine
from servetune.runtime.scheduling.pages import PageAllocator
from servetune.runtime.scheduling.request import GREEDY, Request, Sampling
from servetune.runtime.scheduling.scheduler import Admission, Plan, reach

# A replay and a direct launch run the same kernels. A value frozen at capture is off by far more.
_REPLAY_TOLERANCE = 0.05
_ROUNDS = 5


class HeldBatch:
    """Prefilled prompts whose next decode step can be run again and again. It uses up the engine."""

    def __init__(self, engine: Engine, prompts: Sequence[list[int]], sampling: Sampling = GREEDY) -> None:
        table = engine.table
        self._slots: list[int] = []
        allocators = [PageAllocator(pool) for pool in engine.kv.pools]
        for slot, prompt in enumerate(prompts[: engine.settings.max_batch]):
            pages: list[list[int]] = [[] for _ in allocators]
            tokens = reach(len(prompt) + 1, engine.settings.draft_length)
            if not all(
                allocator.grow(owned, tokens) for allocator, owned in zip(allocators, pages, strict=True)
            ):
                break
            new_pages = [
                (pool, slot, *entry) for pool, owned in enumerate(pages) for entry in enumerate(owned)
            ]
            request = Request(prompt, max_tokens=2, seed=slot, sampling=sampling)
            engine.apply(Plan(admitted=[Admission(slot, request)], new_pages=new_pages))
            for start in range(0, len(prompt), engine.settings.prefill_chunk):
                engine.run_eagerly([slot], [min(engine.settings.prefill_chunk, len(prompt) - start)])
            self._slots.append(slot)
        self._saved = [
            (live, live.clone()) for live in (table.tokens, table.known, table.cached, table.drafts)
        ]

    def rewound(self, rows: int) -> list[int]:
        """Slots for a step of `rows` rows. If the pool holds fewer prompts, rows repeat them."""
        for live, saved in self._saved:
            live.copy_(saved)
        return list(islice(cycle(self._slots), rows))


def step_costs(
    engine: Engine,
    prompts: Sequence[list[int]],
    report: Callable[[float], object] = lambda _: None,
    sampling: Sampling = GREEDY,
) -> dict[int, float]:
    """Milliseconds at each of the engine's graph sizes, once its replay has been checked.

    A GPU's clock follows its load. So each round takes the sizes in an order of its own.
    """
    held, sizes = HeldBatch(engine, prompts, sampling), engine.settings.graph_sizes
    on_gpu = engine.table.tokens.is_cuda
    for size in sizes if on_gpu else ():
        _check_replay(engine, held, size)
        report(0)
    times: dict[int, list[float]] = {size: [] for size in sizes}
    turns = [size for seed in range(_ROUNDS) for size in random.Random(seed).sample(sizes, len(sizes))]
    for done, size in enumerate(turns):
        times[size].append((_replay_ms if on_gpu else _host_ms)(engine, held, size))
        report(done / len(turns))
    return {size: statistics.median(timed) for size, timed in times.items()}


def _check_replay(engine: Engine, held: HeldBatch, size: int) -> None:
    replayed = engine.graphs.replay(held.rewound(size), size).hidden.float()
    held.rewound(size)
    eager = engine.graphs.run_uncaptured(size).hidden.float()
    error = ((replayed - eager).norm() / eager.norm()).item()
    if not error < _REPLAY_TOLERANCE:
        raise RuntimeError(f"the graph of size {size} differs from eager execution by {error:.1e}")


def _replay_ms(engine: Engine, held: HeldBatch, size: int) -> float:
    return device_ms(lambda: engine.graphs.replay(held.rewound(size), size), repeats=3)


def _host_ms(engine: Engine, held: HeldBatch, size: int) -> float:
    slots, start = held.rewound(size), time.perf_counter()
    engine.graphs.replay(slots, size)
    return 1e3 * (time.perf_counter() - start)
