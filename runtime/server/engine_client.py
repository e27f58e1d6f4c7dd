"""The front's handle on the engine's process."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import count
from typing import cast

from servetune.runtime.scheduling.request import Logprobs, Request
from servetune.runtime.server.errors import ApiError, unavailable
from servetune.runtime.server.metrics import Metrics
from servetune.runtime.server.wire import Cancel, Frames, StepReport, Submit, framed


@dataclass(eq=False, slots=True)
class Generation:
    """One sequence in the engine. Its news piles up here until the client's task takes it."""

    number: int
    prompt_tokens: int
    has_news: asyncio.Event
    arrived_s: float
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    rounds: list[tuple[int, int]] = field(default_factory=list)  # the drafts accepted, and those verified
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    cached_tokens: int = 0
    finished: bool = False
    error: ApiError | None = None


class EngineClient(asyncio.Protocol):
    def __init__(self, metrics: Metrics, stall_s: float) -> None:
        self.fault: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._metrics, self._stall_s = metrics, stall_s
        self._frames, self._numbers = Frames(), count()
        self._open: dict[int, Generation] = {}
        self._heard_s = 0.0

    def submit(self, request: Request, has_news: asyncio.Event, arrived_s: float) -> Generation:
        if not self._open:
            self._heard_s = time.monotonic()
        generation = Generation(next(self._numbers), len(request.prompt), has_news, arrived_s)
        self._open[generation.number] = generation
        self._transport.write(framed(Submit(generation.number, request)))
        return generation

    def cancel(self, generation: Generation) -> None:
        """One that has ended is left alone."""
        if self._open.pop(generation.number, None):
            self._transport.write(framed(Cancel(generation.number)))

    def fail_all(self, message: str) -> None:
        for generation in self._open.values():
            generation.error = unavailable(message)
            generation.has_news.set()
        self._open.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        self._give_up("the engine died")

    def data_received(self, data: bytes) -> None:
        self._heard_s = now = time.monotonic()
        for report in self._frames.completed_by(data):
            self._take(report, now)
            if not self.ready.done():
                self.ready.set_result(None)

    def _take(self, report: StepReport, now: float) -> None:
        metrics, new_tokens, rounds = self._metrics, 0, []
        for number, cached_tokens, prompt_logprobs in report.started:
            if generation := self._open.get(number):
                generation.cached_tokens, generation.prompt_logprobs = cached_tokens, prompt_logprobs
                generation.first_token_s = now
                metrics.count_prompt(generation.prompt_tokens, cached_tokens, now - generation.arrived_s)
        for number, tokens, logprobs, drafts, finished in report.grown:
            new_tokens += len(tokens)
            rounds += drafts
            if generation := (self._open.pop(number, None) if finished else self._open.get(number)):
                if generation.last_token_s:
                    metrics.between_tokens.observe(now - generation.last_token_s)
                generation.tokens += tokens
                generation.logprobs += logprobs
                generation.rounds += drafts
                generation.finished, generation.last_token_s = finished, now
                generation.has_news.set()
        metrics.count_step(report.load, new_tokens, rounds)

    def _watch(self) -> None:
        if self._open and time.monotonic() - self._heard_s > self._stall_s:
            self._give_up(f"the engine made no progress for {self._stall_s:g} s")
        else:
            asyncio.get_running_loop().call_later(min(self._stall_s, 1), self._watch)

    def _give_up(self, reason: str) -> None:
        if not self.fault.done():
            self.fault.set_result(reason)
        self.fail_all(f"The request was lost, since {reason}.")
