"""A workload's clients, over HTTP. They send token ids, so that every backend gets the very same prompts."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from servetune.runtime.scheduling.request import Request
from servetune.tuner.analysis.accuracy import matches_gsm8k
from servetune.tuner.backends.servers.endpoint import Endpoint, Reply, ServerFault
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.workloads import Conversation
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Progress

# A server that fails this many requests in a row is down, and the rest would only wait for their timeouts.
_MOST_FAILURES_IN_A_ROW = 32


@dataclass(frozen=True)
class Clients:
    endpoint: Endpoint
    model: str
    config: Config
    encode: Callable[[str], list[int]]

    async def run(
        self,
        conversations: Sequence[Conversation],
        arrivals: Sequence[float] | None = None,
        progress: Progress = lambda _: None,
        first_number: int = 0,
    ) -> list[RequestRecord]:
        """The records are in the workload's order, turn after turn. With no `arrivals` the loop is closed."""
        free, start = asyncio.Semaphore(self.config.workload.concurrency), time.perf_counter()
        records: dict[int, list[RequestRecord]] = {}
        streak = 0

        async def converse(index: int, sent_s: float) -> None:
            nonlocal streak
            turns = await self._converse(conversations[index], first_number + index, start, sent_s)
            records[index], streak = turns, streak + 1 if turns[-1].failure else 0
            if streak >= _MOST_FAILURES_IN_A_ROW:
                raise ServerFault(
                    f"{streak} requests failed in a row: {turns[0].failure or turns[-1].failure}"
                )
            free.release()
            progress(len(records) / len(conversations))

        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(len(conversations)):
                    while arrivals and time.perf_counter() < start + arrivals[index]:
                        await asyncio.sleep(start + arrivals[index] - time.perf_counter())
                    await free.acquire()
                    # Latency counts from the arrival, or a server that falls behind would hide its backlog.
                    tasks.create_task(
                        converse(index, arrivals[index] if arrivals else time.perf_counter() - start)
                    )
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return [record for index in sorted(records) for record in records[index]]

    async def _converse(
        self, conversation: Conversation, number: int, start: float, sent_s: float
    ) -> list[RequestRecord]:
        async def ask(request: Request, sent_s: float) -> RequestRecord:
            reply = await self.endpoint.complete(self._body(request), self.config.backend.timeout_s)
            return _record(request, reply, number, start, sent_s)

        request = conversation.first_request()
        first = await ask(request, sent_s)
        if conversation.answer is not None:
            first = replace(first, correct=matches_gsm8k(first.text or "", conversation.answer))
        if not conversation.follow_up:
            return [first]
        if first.failure:
            return [first, replace(first, failure="its first turn failed")]
        request.output = first.output_token_ids or self.encode(first.text or "")
        second = conversation.second_request(request)
        assert second
        return [first, await ask(second, time.perf_counter() - start)]

    def _body(self, request: Request) -> dict[str, Any]:
        workload, dialect = self.config.workload, self.endpoint.dialect
        return {
            "model": self.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": workload.temperature,
            **({"top_p": workload.top_p, "seed": request.seed % 2**31} if workload.temperature else {}),
            **({} if request.stop_tokens else {"ignore_eos": True}),
            "stream": True,
            "stream_options": {"include_usage": True},
            **dialect.extra_fields,
            # A running server may cache prefixes, and would find the warm-up's and the last run's prompts.
            **({"cache_salt": secrets.token_hex(8)} if dialect.takes_cache_salt else {}),
        }


def _record(request: Request, reply: Reply, number: int, start: float, sent_s: float) -> RequestRecord:
    if reply.failure or reply.first_token_at is None:
        ended_s = time.perf_counter() - start
        return RequestRecord(request.prompt, [], sent_s, ended_s, ended_s, number, failure=reply.failure)
    has_ids = len(reply.token_ids) == reply.tokens
    return RequestRecord(
        request.prompt,
        reply.token_ids if has_ids else [],
        *(sent_s, reply.first_token_at - start, reply.last_token_at - start),
        conversation=number,
        unnamed_tokens=0 if has_ids else reply.tokens or 0,
        text="".join(reply.pieces),
        tally=reply.tally,
    )
