"""Whether the clients kept up. If they did not, the figures are theirs and not the server's."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from servetune.runtime.base.notices import RunWarning

_TICK_S = 0.01
_SHORTEST_S = 1.0  # a shorter run is mostly its start
_BUSY_SHARE = 0.9  # of one core
_NOTABLE_LAG_S, _NOTABLE_SHARE_OF_TTFT = 0.005, 0.1


@dataclass
class ClientLoad:
    """Of one process."""

    wall_s: float = 0
    busy_s: float = 0
    lag_s: float = 0  # how long something that was due waited for its turn, on average


@asynccontextmanager
async def watched() -> AsyncIterator[ClientLoad]:
    load, lags = ClientLoad(), []

    async def tick() -> None:
        while True:
            due = time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            lags.append(max(time.perf_counter() - due, 0))

    ticking, wall, busy = asyncio.create_task(tick()), time.perf_counter(), time.thread_time()
    gc.disable()  # a collection over all the chunks so far would show as a slow token
    try:
        yield load
    finally:
        gc.enable()
        ticking.cancel()
    load.wall_s, load.busy_s = time.perf_counter() - wall, time.thread_time() - busy
    # What arrives during a pause waits for half of it on average, and a long pause catches more.
    load.lag_s = sum(lag * (_TICK_S + lag / 2) for lag in lags) / load.wall_s


def client_warnings(loads: Sequence[ClientLoad], ttft_s: float) -> Iterator[RunWarning]:
    timed = [load for load in loads if load.wall_s > _SHORTEST_S]
    lag_s = max((load.lag_s for load in timed), default=0)
    if any(load.busy_s > _BUSY_SHARE * load.wall_s for load in timed):
        cause = "kept a core busy. Raise backend.client_processes"
    elif lag_s > max(_NOTABLE_LAG_S, _NOTABLE_SHARE_OF_TTFT * ttft_s):
        cause = "often waited for a core. Stop other work on this machine, or raise backend.client_processes"
    else:
        return
    yield RunWarning(
        "busy_client", f"The server may be faster than these figures, since servetune's own client {cause}."
    )
