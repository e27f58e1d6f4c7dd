"""Closed-loop clients: each sends its next request the moment that its last one ends."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from servetune.runtime.request import Request
from servetune.tuner.trial import RequestRecord
from servetune.tuner.worker.loop import Report
from servetune.tuner.workloads import Conversation


class Server(Protocol):
    @property
    def idle(self) -> bool: ...
    def submit(self, request: Request) -> None: ...
    def step(self) -> list[Request]: ...


@dataclass
class _Sent:
    conversation: int
    turn: int
    sent_s: float
    first_token_s: float = 0.0
    finished_s: float = 0.0


def run_closed_loop(
    server: Server, conversations: Sequence[Conversation], concurrency: int, report: Report
) -> tuple[RequestRecord, ...]:
    """The records come in the workload's order, turn after turn."""
    unopened = iter(enumerate(conversations))
    log: dict[Request, _Sent] = {}
    closed, start = 0, time.perf_counter()

    def send(request: Request, conversation: int, turn: int) -> None:
        log[request] = _Sent(conversation, turn, time.perf_counter() - start)
        server.submit(request)

    def open_next(count: int) -> None:
        for index, conversation in islice(unopened, count):
            send(conversation.first_request(), index, 0)

    open_next(concurrency)
    while not server.idle:
        grown = server.step()
        now = time.perf_counter() - start
        for request in grown:
            sent = log[request]
            sent.first_token_s = sent.first_token_s or now
            if not request.finished:
                continue
            sent.finished_s = now
            if sent.turn == 0 and (second := conversations[sent.conversation].second_request(request)):
                send(second, sent.conversation, 1)
            else:
                closed += 1
                open_next(1)
        report(closed / len(conversations))
    return tuple(
        RequestRecord(
            r.prompt, r.output, s.sent_s, s.first_token_s, s.finished_s, s.conversation, tuple(r.rounds)
        )
        for r, s in sorted(log.items(), key=lambda item: (item[1].conversation, item[1].turn))
    )
