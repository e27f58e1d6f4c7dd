"""A context role prefills and picks the first token. A generation role takes over its KV and decodes."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from servetune.runtime.disaggregated.channel import Channel
from servetune.runtime.engine.distributed import DistributedEngine
from servetune.runtime.engine.loop import Engine
from servetune.runtime.parallel.link import Link
from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import Growth, Request


@dataclass(frozen=True)
class Prefill:
    buffer: int
    request: Request


@dataclass(frozen=True)
class Prefilled:
    buffer: int
    tokens: list[int]  # the first token, then its drafts
    growth: Growth
    seconds: float  # to gather and send the KV


def serve_context(engine: Engine | DistributedEngine, link: Link, channel: Channel) -> None:
    """Prefills until the link sends None."""
    engine.keep_finished()
    buffers: dict[Request, int] = {}
    # Logprobs can fill the link while prompts fill it the other way, so sending must not stop the reading.
    with ThreadPoolExecutor(1) as sender:
        while True:
            while not buffers or link.poll():
                asked = link.recv()
                if asked is None:
                    return
                request = replace(asked.request.fresh(), max_tokens=1)
                buffers[request] = asked.buffer
                engine.submit(request)
            for request in engine.step():
                start, index = time.perf_counter(), buffers.pop(request)
                size = engine.payload_layout.payload_bytes(len(request.prompt))
                tokens = engine.hand_over(request, channel.buffers[index, :size])
                channel.send(index, size)
                prefilled = Prefilled(index, tokens, request.growth_since(0, 0), time.perf_counter() - start)
                sender.submit(link.send, prefilled)


@dataclass
class Transfers:
    count: int = 0
    bytes: int = 0
    seconds: float = 0.0  # gathering, copying and scattering; waiting for a turn is not counted


class GenerationRole:
    """Serves as an engine does. A request holds a staging buffer from its prefill until it gets a slot."""

    def __init__(self, engine: Engine | DistributedEngine, link: Link, channel: Channel) -> None:
        self._engine, self._link, self._channel = engine, link, channel
        self._unsent: deque[Request] = deque()
        self._free_buffers = list(range(len(channel.buffers)))
        self._prefilling: dict[int, Request] = {}
        self._scattering: deque[tuple[int, torch.cuda.Event, torch.cuda.Event]] = deque()
        self.transfers = Transfers()

    @property
    def idle(self) -> bool:
        return self._engine.idle and not (self._unsent or self._prefilling or self._scattering)

    @property
    def load(self) -> Load:
        """The pages are this role's alone."""
        prefilling = sum(not request.cancelled for request in self._prefilling.values())
        return self._engine.load + Load(running=prefilling, waiting=len(self._unsent))

    def submit(self, request: Request) -> None:
        self._unsent.append(request)
        self._send()

    def cancel(self, request: Request) -> None:
        """A prefill that the context role has been asked for runs to its end, and is dropped."""
        if request in self._unsent:
            self._unsent.remove(request)
        elif request not in self._prefilling.values():
            self._engine.cancel(request)
        request.cancelled = True

    def step(self) -> list[Request]:
        self._send()
        started: list[Request] = []
        while self._prefilling and (self._link.poll() or (self._engine.idle and not started)):
            started.append(self._take(self._link.recv()))
        started = [request for request in started if not request.cancelled]
        return started or self._engine.step()  # a first token does not wait for a decode step

    def _send(self) -> None:
        while self._scattering and self._scattering[0][2].query():
            index, start, end = self._scattering.popleft()
            self.transfers.seconds += start.elapsed_time(end) / 1e3
            self._free_buffers.append(index)
        while self._unsent and self._free_buffers:
            request, index = self._unsent.popleft(), self._free_buffers.pop()
            self._prefilling[index] = request
            self._link.send(Prefill(index, request))

    def _take(self, prefilled: Prefilled) -> Request:
        request, start = self._prefilling.pop(prefilled.buffer), time.perf_counter()
        size = self._engine.payload_layout.payload_bytes(len(request.prompt))
        self._channel.receive(prefilled.buffer, size)
        request.grow(prefilled.growth)
        if request.finished:
            self._free_buffers.append(prefilled.buffer)
        else:
            payload = self._received(self._channel.buffers[prefilled.buffer, :size])
            self._engine.take_over(request, prefilled.tokens, payload, self._installing(prefilled.buffer))
        self.transfers.count += 1
        self.transfers.bytes += size
        self.transfers.seconds += prefilled.seconds + time.perf_counter() - start
        return request

    def _received(self, payload: torch.Tensor) -> torch.Tensor:
        return payload

    @contextmanager
    def _installing(self, buffer: int) -> Iterator[None]:
        if self._engine.device.type == "cuda":  # the buffer is in use until the device gets to the copy
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._scattering.append((buffer, start, end))
        else:
            began = time.perf_counter()
            yield
            self.transfers.seconds += time.perf_counter() - began
            self._free_buffers.append(buffer)
