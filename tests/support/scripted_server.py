"""The real HTTP front and engine loop, around an engine that says what a test tells it to."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice

from running_server import Reachable
from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import Logprobs
from servetune.runtime.server.engine_loop import EngineLoop
from servetune.runtime.server.front import serve_http
from servetune.runtime.server.intake import Intake
from servetune.runtime.server.settings import ServerSettings
from servetune.runtime.weights.text import ModelText

_SETTINGS = ServerSettings(("tiny",), "/models/tiny", 1024, 0, 8, 100_000, drain_s=60, stall_s=60)


class ScriptedEngine:
    """Every request gets `script`, round and round."""

    def __init__(self):
        self.script, self.tokens_per_step, self.logprob, self.step_s = [64], 1, -1.0, 0.0
        self.is_paused = self.is_hung = False
        self.seen, self.running = [], []

    @property
    def idle(self):
        return not self.running

    @property
    def load(self):
        return Load(running=len(self.running))

    def submit(self, request):
        self.seen.append(request)
        self.running.append(request)

    def cancel(self, request):
        request.cancelled = True
        self.running.remove(request)

    def step(self):
        time.sleep(0.005 if self.is_paused else self.step_s)
        while self.is_hung:
            time.sleep(0.005)
        grown = [] if self.is_paused else self.running
        for request in grown:
            score = Logprobs(self.logprob, [(token, -2.0) for token in range(request.top_logprobs or 0)])
            if request.scores_prompt and not request.output:
                request.prompt_logprobs = [score] * (len(request.prompt) - 1)
            start = len(request.output) % len(self.script)
            for token in islice(cycle(self.script), start, start + self.tokens_per_step):
                if not request.finished:
                    request.output.append(token)
                    request.logprobs += [] if request.top_logprobs is None else [score]
        self.running = [request for request in self.running if not request.finished]
        return grown


class ScriptedServer(Reachable):
    def __init__(self, port, settings, model):
        super().__init__(f"http://127.0.0.1:{port}", settings.names[0], settings.key)
        self.engine, self.tokenizer = ScriptedEngine(), model.tokenizer

    def say(self, text):
        self.engine.script = [*self.tokenizer(text)["input_ids"], self.tokenizer.eos_token_id]


@contextmanager
def scripted_server(folder, **settings):
    settings, model = replace(_SETTINGS, **settings), ModelText(str(folder))
    listener, (fronts_end, engines_end) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    server, is_ready = ScriptedServer(listener.getsockname()[1], settings, model), threading.Event()
    intake = Intake(model, settings)

    async def serve():
        loop = asyncio.get_running_loop()
        stop = loop.create_future()
        server.drain = lambda: loop.call_soon_threadsafe(lambda: stop.done() or stop.set_result(None))
        try:
            return await serve_http(intake, settings, listener, fronts_end, is_ready.set, stop)
        finally:
            fronts_end.shutdown(socket.SHUT_RDWR)

    with engines_end, ThreadPoolExecutor(2) as threads:
        server.ending = threads.submit(asyncio.run, serve())
        looping = threads.submit(EngineLoop(server.engine, engines_end).run)
        assert is_ready.wait(60)
        try:
            yield server
        finally:
            server.engine.is_paused = server.engine.is_hung = False
            if not server.ending.done():
                server.drain()
            server.ending.result()
            looping.result()
