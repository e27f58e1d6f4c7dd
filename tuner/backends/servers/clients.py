"""A workload's clients, over HTTP. They send token ids, so that every backend gets the very same prompts."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from servetune.runtime.scheduling.request import Request
from servetune.tuner.analysis.accuracy import matches_gsm8k
from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault
from servetune.tuner.backends.servers.reply import Reply
from servetune.tuner.base.identity import digest
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.trials.measurement import RequestRecord, hopeless_after
from servetune.tuner.trials.trial import Progress

# A server that fails this many requests in a row is down, and the rest would only wait for their timeouts.
_MOST_FAILURES_IN_A_ROW = 32
_TIMER_ERROR_S = 0.001
_BUSY = (429, 503, 529)  # the HTTP statuses of a server that is up, and sheds load


@dataclass(frozen=True)
class Exchange:
    """One request, and what came of it."""

    request: Request
    posted_at: float  # by perf_counter
    reply: Reply
    record: RequestRecord
    has_stop_strings: bool = False

    @property
    def was_turned_away(self) -> bool:
        return self.reply.status in _BUSY


class _Outage:
    """Tells a server that is down from one that refuses a part of its requests."""

    def __init__(self) -> None:
        self._streak, self._has_served = 0, False

    def check(self, exchange: Exchange) -> None:
        failure, status = exchange.record.failure, exchange.reply.status
        self._has_served |= not failure
        is_a_refusal = exchange.was_turned_away or (self._has_served and status not in (None, 200))
        self._streak = self._streak + 1 if failure and not is_a_refusal else 0
        if self._streak >= _MOST_FAILURES_IN_A_ROW:
            raise ServerFault(f"{self._streak} requests failed in a row: {exchange.reply.failure}")


@dataclass(frozen=True)
class Schedule:
    clients: int
    arrivals: Sequence[float] | None = None  # with None the loop is closed
    give_up_after_s: float = math.inf  # no conversation starts later
    first_number: int = 0
    start: float | None = None  # by perf_counter; by default, at once
    salt: str | None = None  # that the requests share; with None, each gets its own
    most_misses: float = math.inf  # of the goodput limits; after more, no conversation starts


@dataclass(frozen=True)
class Clients:
    endpoint: Endpoint
    model: str
    config: Config
    encode: Callable[[str], list[int]]

    async def run(
        self, conversations: Sequence[Conversation], schedule: Schedule, progress: Progress = lambda _: None
    ) -> list[Exchange]:
        """They are in the workload's order, turn after turn."""
        return await self.run_share(conversations, schedule, count().__next__, progress)

    async def run_share(
        self,
        conversations: Sequence[Conversation],
        schedule: Schedule,
        take: Callable[[], int],
        progress: Progress = lambda _: None,
        count_a_miss: Callable[[], int] | None = None,
    ) -> list[Exchange]:
        """Whenever a client is free, `take` gives the index of its next conversation."""
        free, start = asyncio.Semaphore(schedule.clients), schedule.start or time.perf_counter()
        ended: dict[int, list[Exchange]] = {}
        outage, arrivals = _Outage(), schedule.arrivals
        is_hopeless = hopeless_after(schedule.most_misses, self.config.goodput, count_a_miss)

        async def converse(index: int, sent_s: float) -> None:
            ended[index] = await self._converse(
                conversations[index], schedule.first_number + index, schedule, start, sent_s
            )
            outage.check(ended[index][-1])
            if any(is_hopeless(exchange.record) for exchange in ended[index]):
                while take() < len(conversations):  # so that no other process sends them either
                    pass
            free.release()
            progress(len(ended) / len(conversations))

        try:
            async with asyncio.TaskGroup() as tasks:
                await _until(start)
                while await free.acquire() and time.perf_counter() - start < schedule.give_up_after_s:
                    if (index := take()) >= len(conversations):
                        break
                    await _until(start + (arrivals[index] if arrivals else 0))
                    # Latency counts from the arrival, or a server that falls behind would hide its backlog.
                    tasks.create_task(
                        converse(index, arrivals[index] if arrivals else time.perf_counter() - start)
                    )
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return [exchange for index in sorted(ended) for exchange in ended[index]]

    async def _converse(
        self, conversation: Conversation, number: int, schedule: Schedule, start: float, sent_s: float
    ) -> list[Exchange]:
        exchanges: list[Exchange] = []
        replies: list[list[int]] = []
        arrived_s = sent_s if schedule.arrivals else None
        for index, turn in enumerate(conversation.turns):
            if index:
                before = exchanges[-1].record
                if before.failure:
                    unsent = replace(before, failure="an earlier turn failed")
                    exchanges.append(replace(exchanges[-1], record=unsent))
                    continue
                output = before.output_token_ids or self.encode(before.text or "")
                replies.append(conversation.turns[index - 1].reply_in(output))
                sent_s = turn.due_s(time.perf_counter() - start, arrived_s)
                await _until(start + sent_s)
            request = turn.asked(replies)
            body, posted_at = self._body(request, turn, schedule.salt), time.perf_counter()
            reply = await self.endpoint.complete(body, self.config.backend.timeout_s)
            record = _record(request, reply, number, start, sent_s)
            if conversation.answer is not None and not index:
                record = replace(record, correct=matches_gsm8k(record.text or "", conversation.answer))
            exchanges.append(Exchange(request, posted_at, reply, record, "stop" in turn.settings))
        return exchanges

    def _body(self, request: Request, turn: Turn, salt: str | None) -> dict[str, Any]:
        sampling, dialect = request.sampling, self.endpoint.dialect
        own = {name: value for name, value in turn.settings.items() if name in dialect.row_settings}
        body = {
            "model": self.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            **({"top_p": sampling.top_p, "seed": request.seed % 2**31} if sampling.temperature else {}),
            **({} if request.stop_tokens else {"ignore_eos": True}),
            **dialect.extra_fields,
            **(dialect.neutral_sampling if own else {}),
            **own,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if "min_tokens" in own:  # the engines refuse one above the cap
            body["min_tokens"] = min(own["min_tokens"], request.max_tokens)
        if dialect.takes_cache_salt:
            body["cache_salt"] = digest([salt, request.cache_salt]) if salt else secrets.token_hex(8)
        return body


async def _until(moment: float) -> None:
    """The loop's timers are up to a millisecond late, so the last of the wait only yields to other tasks."""
    while (left := moment - time.perf_counter()) > 0:
        await asyncio.sleep(left - _TIMER_ERROR_S)


def _record(request: Request, reply: Reply, number: int, start: float, sent_s: float) -> RequestRecord:
    if reply.failure:
        ended_s = time.perf_counter() - start
        return RequestRecord(request.prompt, [], sent_s, ended_s, ended_s, number, failure=reply.failure)
    ids, tokens = reply.token_ids, reply.tokens
    return RequestRecord(
        request.prompt,
        ids if len(ids) == tokens else [],
        *(sent_s, reply.first_token_at - start, reply.last_token_at - start),
        conversation=number,
        unnamed_tokens=0 if len(ids) == tokens else tokens,
        unread_tokens=max(len(request.prompt) - (reply.prompt_tokens or len(request.prompt)), 0),
        text=reply.text,
        tally=reply.tally,
        cached_tokens=reply.cached_tokens,
        is_argmax=request.sampling.is_argmax,
    )
