"""What a decode step costs at each graph size, on the KV of real prompts."""

import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from servetune.kernels.timing import device_ms
from servetune.runtime.engine import Engine
from servetune.runtime.pages import pages_for
from servetune.runtime.request import Request
from servetune.runtime.scheduler import Plan

# A replay and a direct launch run the same kernels. A value frozen at capture is off by far more.
_REPLAY_TOLERANCE = 0.05


class HeldBatch:
    """Prefilled prompts whose next decode step can be run again and again. It uses up the engine."""

    def __init__(self, engine: Engine, prompts: Sequence[list[int]]) -> None:
        self._table = engine.table
        self._slots: list[int] = []
        free_pages = iter(range(1, engine.kv.pages + 1))
        for slot, prompt in enumerate(prompts[: engine.settings.max_batch]):
            needed = pages_for(len(prompt) + 1, engine.kv.page_size)
            pages = [(slot, index, page) for index, page in enumerate(islice(free_pages, needed))]
            if len(pages) < needed:
                break
            self._table.apply(Plan(admitted=[(slot, Request(prompt, max_tokens=1))], new_pages=pages))
            for start in range(0, len(prompt), engine.settings.prefill_chunk):
                engine.run_eagerly([slot], [min(engine.settings.prefill_chunk, len(prompt) - start)])
            self._slots.append(slot)
        self._known, self._cached = self._table.known.clone(), self._table.cached.clone()

    def rewound(self, rows: int) -> list[int]:
        """Slots for a step of `rows` rows. If the pool holds fewer prompts, rows repeat them."""
        self._table.known.copy_(self._known)
        self._table.cached.copy_(self._cached)
        return list(islice(cycle(self._slots), rows))


def step_costs(engine: Engine, prompts: Sequence[list[int]]) -> Iterator[tuple[int, float]]:
    """Yields each of the engine's graph sizes with its milliseconds, once its replay has been checked."""
    held = HeldBatch(engine, prompts)
    for size in engine.settings.graph_sizes:
        yield size, (_replay_ms if engine.table.tokens.is_cuda else _host_ms)(engine, held, size)


def _replay_ms(engine: Engine, held: HeldBatch, size: int) -> float:
    replayed = engine.graphs.replay(held.rewound(size), size).hidden.float()
    held.rewound(size)
    eager = engine.graphs.run_uncaptured(size).hidden.float()
    error = ((replayed - eager).norm() / eager.norm()).item()
    if not error < _REPLAY_TOLERANCE:
        raise RuntimeError(f"the graph of size {size} differs from eager execution by {error:.1e}")
    return device_ms(lambda: engine.graphs.replay(held.rewound(size), size), repeats=9)


def _host_ms(engine: Engine, held: HeldBatch, size: int) -> float:
    times = []
    for _ in range(5):
        slots, start = held.rewound(size), time.perf_counter()
        engine.graphs.replay(slots, size)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
