"""Clients. Each opens its next conversation when its last one has ended, and the next one has arrived."""

import heapq
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from servetune.runtime.base.notices import Notice
from servetune.runtime.scheduling.request import Request
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.traffic.sampling import COMMON_SETTINGS, unapplied
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.stop_strings import Decode, length_at_a_stop

_LONGEST_SLEEP_S = 0.1


class Server(Protocol):
    @property
    def idle(self) -> bool: ...
    def submit(self, request: Request) -> None: ...
    def step(self) -> list[Request]: ...
    def cancel(self, request: Request) -> None: ...


@dataclass
class _Client:
    """One conversation, while it goes on."""

    number: int
    turns: Sequence[Turn]
    sent_s: float  # this and the next two are of its current turn
    first_token_s: float = 0.0
    tokens_seen: int = 0
    replies: list[list[int]] = field(default_factory=list)
    records: list[RequestRecord] = field(default_factory=list)

    @property
    def turn(self) -> Turn:
        return self.turns[len(self.replies)]

    def final_length(self, request: Request, decode: Decode | None) -> int | None:
        """Of the output. None while the request goes on."""
        seen, self.tokens_seen = self.tokens_seen, len(request.output)
        stops = self.turn.settings.get("stop")
        cut = length_at_a_stop(request.output, seen, stops, decode) if decode and stops else None
        return cut or (len(request.output) if request.finished else None)

    def end_turn(self, request: Request, length: int, now: float) -> None:
        output = request.output[:length]
        self.records.append(
            RequestRecord(
                *(request.prompt, output, self.sent_s, self.first_token_s, now),
                conversation=self.number,
                rounds=tuple(request.rounds),
                cached_tokens=request.cached_tokens,
                is_argmax=request.sampling.is_argmax,
            )
        )
        self.replies.append(self.turn.reply_in(output))
        self.first_token_s, self.tokens_seen = 0.0, 0


def unapplied_settings(conversations: Sequence[Conversation], has_tokenizer: bool) -> list[Notice]:
    applied = COMMON_SETTINGS | {"cache_salt"}
    return unapplied(conversations, applied if has_tokenizer else applied - {"stop"})


def run_clients(
    server: Server,
    conversations: Sequence[Conversation],
    concurrency: int,
    report: Progress,
    arrivals: Sequence[float] | None = None,
    give_up_after_s: float = math.inf,
    decode: Decode | None = None,
    is_hopeless: Callable[[RequestRecord], bool] = lambda _: False,
) -> tuple[RequestRecord, ...]:
    """The records come in the workload's order, turn after turn. With no `arrivals` the loop is closed.

    After `give_up_after_s`, or a request after which the run `is_hopeless`, no conversation is opened. The
    last ones then have no record. Stop strings need `decode`.
    """
    clients: list[_Client] = []
    in_flight: dict[Request, _Client] = {}
    thinking: list[tuple[float, int]] = []  # a heap of when each client's next turn is due
    closed, start = 0, time.perf_counter()

    def send(client: _Client) -> None:
        request = client.turn.asked(client.replies)
        in_flight[request] = client
        server.submit(request)

    def continue_those_due() -> float:
        """This and the next return the wait for the next request, which is endless if there is none yet."""
        while thinking:
            if (wait_s := thinking[0][0] - (time.perf_counter() - start)) > 0:
                return wait_s
            send(clients[heapq.heappop(thinking)[1]])
        return math.inf

    def open_those_due() -> float:
        while (number := len(clients)) < min(len(conversations), closed + concurrency):
            now = time.perf_counter() - start
            if now > give_up_after_s:
                break
            # Latency counts from the arrival, or a server that falls behind would hide its backlog.
            due = arrivals[number] if arrivals else now
            if due > now:
                return due - now
            clients.append(_Client(number, conversations[number].turns, due))
            send(clients[-1])
        return math.inf

    while True:
        wait_s = min(continue_those_due(), open_those_due())
        if server.idle and wait_s == math.inf:
            break
        if server.idle:
            time.sleep(min(wait_s, _LONGEST_SLEEP_S))
        grown = [] if server.idle else server.step()
        now = time.perf_counter() - start
        for request in grown:
            client = in_flight[request]
            client.first_token_s = client.first_token_s or now
            if (length := client.final_length(request, decode)) is None:
                continue
            if not request.finished:
                server.cancel(request)
            in_flight.pop(request).end_turn(request, length, now)
            if is_hopeless(client.records[-1]):
                give_up_after_s = 0
            if len(client.replies) < len(client.turns):
                client.sent_s = client.turn.due_s(now, arrivals[client.number] if arrivals else None)
                heapq.heappush(thinking, (client.sent_s, client.number))
            else:
                closed += 1
        report(closed / len(conversations))
    return tuple(record for client in clients for record in client.records)
