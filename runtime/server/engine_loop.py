"""The engine's side of a server. While it has work it never waits for the front."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import Request
from servetune.runtime.server.wire import Cancel, Frames, Grown, Started, StepReport, Submit, framed

_READ_BYTES = 1 << 18
_IDLE_CHECK_MS = 500


class ServedEngine(Protocol):
    @property
    def idle(self) -> bool: ...
    @property
    def load(self) -> Load: ...
    def submit(self, request: Request) -> None: ...
    def cancel(self, request: Request) -> None: ...
    def step(self) -> list[Request]: ...


@dataclass(slots=True)
class _Reported:
    number: int
    tokens: int = 0
    rounds: int = 0


class EngineLoop:
    def __init__(self, engine: ServedEngine, front: socket.socket) -> None:
        self._engine, self._front = engine, front
        self._frames, self._unsent = Frames(), bytearray()
        self._by_number: dict[int, Request] = {}
        self._reported: dict[Request, _Reported] = {}
        self._events = select.poll()
        front.setblocking(False)

    def run(self, while_idle: Callable[[], None] = lambda: None) -> None:
        """Until the front goes away. `while_idle` may raise, if a part of the engine has died."""
        with suppress(_FrontGone):
            self._report([])
            while True:
                has_orders = self._take_orders()
                if not self._engine.idle:
                    self._report(self._engine.step())
                elif has_orders:  # a cancellation may have changed the load
                    self._report([])
                else:
                    while_idle()
                    self._flush()

    def _take_orders(self) -> bool:
        self._events.register(self._front, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        if not self._events.poll(_IDLE_CHECK_MS if self._engine.idle else 0):
            return False
        has_orders = False
        while data := self._receive():
            for order in self._frames.completed_by(data):
                self._obey(order)
                has_orders = True
        return has_orders

    def _obey(self, order: Submit | Cancel) -> None:
        if isinstance(order, Submit):
            self._by_number[order.number] = order.request
            self._reported[order.request] = _Reported(order.number)
            self._engine.submit(order.request)
        elif request := self._by_number.pop(order.number, None):  # or else it has just finished
            del self._reported[request]
            self._engine.cancel(request)

    def _report(self, requests: list[Request]) -> None:
        started: list[Started] = []
        grown: list[Grown] = []
        for request in requests:
            reported, finished = self._reported[request], request.finished
            number, tokens = reported.number, reported.tokens
            if not tokens:
                started.append(Started(number, request.cached_tokens, request.prompt_logprobs))
            rounds = request.rounds
            drafts = [(each.accepted, each.drafted) for each in rounds[reported.rounds :]] if rounds else []
            grown.append((number, request.output[tokens:], request.logprobs[tokens:], drafts, finished))
            reported.tokens, reported.rounds = len(request.output), len(rounds)
            if finished:
                del self._reported[request], self._by_number[number]
        self._unsent += framed(StepReport(self._engine.load, started, grown))
        self._flush()

    def _receive(self) -> bytes | None:
        try:
            if data := self._front.recv(_READ_BYTES):
                return data
        except BlockingIOError:
            return None
        except ConnectionError:
            pass
        raise _FrontGone

    def _flush(self) -> None:
        """What the socket does not take waits here. A front that lags submits nothing, so this is bounded."""
        try:
            del self._unsent[: self._front.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise _FrontGone from None


class _FrontGone(Exception):
    pass
