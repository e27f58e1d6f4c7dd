"""Clients. Each sends its next request when its last one has ended, and the next one has arrived."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from servetune.runtime.scheduling.request import Request
from servetune.tuner.traffic.workloads import Conversation
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Progress

_LONGEST_SLEEP_S = 0.1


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


def run_clients(
    server: Server,
    conversations: Sequence[Conversation],
    concurrency: int,
    report: Progress,
    arrivals: Sequence[float] | None = None,
    give_up_after_s: float = math.inf,
) -> tuple[RequestRecord, ...]:
    """The records come in the workload's order, turn after turn. With no `arrivals` the loop is closed.

    After `give_up_after_s` no conversation is opened, so the last ones have no record.
    """
    log: dict[Request, _Sent] = {}
    opened, closed, start = 0, 0, time.perf_counter()

    def send(request: Request, conversation: int, turn: int, sent_s: float) -> None:
        log[request] = _Sent(conversation, turn, sent_s)
        server.submit(request)

    def open_those_due() -> float | None:
        """Returns the wait until the next arrival, or None if no more can be opened for now."""
        nonlocal opened
        while opened < min(len(conversations), closed + concurrency):
            now = time.perf_counter() - start
            if now > give_up_after_s:
                break
            # Latency counts from the arrival, or a server that falls behind would hide its backlog.
            due = arrivals[opened] if arrivals else now
            if due > now:
                return due - now
            send(conversations[opened].first_request(), opened, 0, due)
            opened += 1
        return None

    while True:
        wait_s = open_those_due()
        if server.idle and not wait_s:
            break
        if wait_s and server.idle:
            time.sleep(min(wait_s, _LONGEST_SLEEP_S))
        grown = [] if server.idle else server.step()
        now = time.perf_counter() - start
        for request in grown:
            sent = log[request]
            sent.first_token_s = sent.first_token_s or now
            if not request.finished:
                continue
            sent.finished_s = now
            second = conversations[sent.conversation].second_request(request) if sent.turn == 0 else None
            if second:
                send(second, sent.conversation, 1, now)
            else:
                closed += 1
        report(closed / len(conversations))
    return tuple(
        RequestRecord(
            r.prompt, r.output, s.sent_s, s.first_token_s, s.finished_s, s.conversation, tuple(r.rounds)
        )
        for r, s in sorted(log.items(), key=lambda item: (item[1].conversation, item[1].turn))
    )
