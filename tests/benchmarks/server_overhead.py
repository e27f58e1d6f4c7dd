"""What HTTP costs for each token, with no GPU: the real front and loop, around an engine that only waits.

Run as: python tests/benchmarks/server_overhead.py [MODEL]
"""

import asyncio
import gc
import multiprocessing
import random
import socket
import sys
import time

import aiohttp
import psutil

from servetune.runtime.scheduling.load import Load
from servetune.runtime.server.engine_loop import EngineLoop
from servetune.runtime.server.front import serve_http
from servetune.runtime.server.intake import Intake
from servetune.runtime.server.settings import ServerSettings
from servetune.runtime.weights.text import ModelText

STEP_MS_BY_STREAMS = {1: 4, 64: 7, 256: 14}
PROMPT, OUTPUT = 1024, 256


class PacedEngine:
    """As on a GPU, the host's work overlaps the step."""

    def __init__(self, step_s, loop_s, steps):
        self._step_s, self._loop_s, self._steps = step_s, loop_s, steps
        self._running, self._due, self._left = [], 0.0, 0.0

    idle = property(lambda self: not self._running)
    load = property(lambda self: Load(len(self._running)))

    def submit(self, request):
        self._running.append(request)

    def step(self):
        self._loop_s.value += time.thread_time() - self._left
        self._steps.value += 1
        self._due = max(self._due + self._step_s.value, time.monotonic())
        time.sleep(max(self._due - time.monotonic(), 0))
        grown = self._running
        for request in grown:
            request.output.append(random.randrange(1000, 3000))
        self._running = [request for request in grown if not request.finished]
        self._left = time.thread_time()
        return grown


async def front(model, listener, link):
    settings = ServerSettings((model,), model, 2048, 0, 1024, 10**6, drain_s=1, stall_s=60)
    intake = Intake(ModelText(model), settings)
    gc.freeze()
    await serve_http(intake, settings, listener, link, lambda: None, asyncio.Future())


async def clients(url, streams, rounds):
    body = {"prompt": list(range(PROMPT)), "max_tokens": OUTPUT, "stream": True}

    async def client(session):
        for _ in range(rounds):
            async with session.post(url, json=body, raise_for_status=True) as response:
                assert (await response.read()).endswith(b"[DONE]\n\n")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(streams)))


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds=4):
    forking = multiprocessing.get_context("fork")
    step_s, loop_s, steps = (forking.RawValue("d") for _ in range(3))
    listener, (fronts_end, engines_end) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
    loop = EngineLoop(PacedEngine(step_s, loop_s, steps), engines_end)
    forking.Process(target=loop.run, daemon=True).start()
    http = forking.Process(target=lambda: asyncio.run(front(model, listener, fronts_end)), daemon=True)
    http.start()
    asyncio.run(clients(url, 1, 1))
    print("streams  step ms  share of ideal  loop us/step  front us/token")
    for streams, step_ms in STEP_MS_BY_STREAMS.items():
        step_s.value, loop_s.value, steps.value = step_ms / 1e3, 0, 0
        before_s, start = sum(psutil.Process(http.pid).cpu_times()[:2]), time.monotonic()
        asyncio.run(clients(url, streams, rounds))
        share = rounds * OUTPUT * step_s.value / (time.monotonic() - start)
        front_s = sum(psutil.Process(http.pid).cpu_times()[:2]) - before_s
        costs = 1e6 * loop_s.value / steps.value, 1e6 * front_s / (streams * rounds * OUTPUT)
        print(f"{streams:7} {step_ms:8} {share:15.3f} {costs[0]:13.0f} {costs[1]:15.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
