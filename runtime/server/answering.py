"""One order's way through the engine, and its reply to the client."""

import asyncio
from collections.abc import Iterator

from aiohttp import web

from servetune.runtime.server.choice import Choice, Delta
from servetune.runtime.server.engine_client import EngineClient
from servetune.runtime.server.errors import ApiError
from servetune.runtime.server.metrics import Metrics
from servetune.runtime.server.order import Order
from servetune.runtime.server.replies import Reply, event, to_json
from servetune.runtime.server.vocabulary import Vocabulary

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the chunks back
}


class Answering:
    """It submits the order at once, and must be closed."""

    def __init__(
        self, order: Order, engine: EngineClient, metrics: Metrics, vocabulary: Vocabulary, arrived_s: float
    ) -> None:
        self._order, self._engine, self._metrics = order, engine, metrics
        self._has_news = asyncio.Event()
        self.choices = [
            Choice(index, order, engine.submit(sequence.request, self._has_news, arrived_s), vocabulary)
            for index, sequence in enumerate(order.sequences)
        ]
        self._open = list(self.choices)

    def close(self) -> None:
        """What has not finished by now has lost its client, or its engine."""
        for choice in self._open:
            self._engine.cancel(choice.generation)
            self._metrics.count_end("error" if choice.generation.error else "abort")

    async def send_whole(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        sums = [Delta(is_first=True) for _ in self.choices]
        while self._open:
            await self._has_news.wait()
            for choice, delta in self._news():
                sums[choice.index].extend(delta)
        has_logprobs = self._order.sequences[0].request.top_logprobs is not None  # which may be a million
        whole = await asyncio.to_thread(reply.whole, sums) if has_logprobs else reply.whole(sums)
        response = web.json_response(whole, dumps=to_json)
        await response.prepare(request)
        await response.write_eof()
        return response

    async def send_stream(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        """While a slow client holds a write up, its tokens gather, and then leave in one chunk."""
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)
        try:
            while True:
                await self._has_news.wait()
                events = "".join([reply.chunk(choice, delta) for choice, delta in self._news()])
                if not self._open:
                    break
                await response.write(events.encode())
            if self._order.body.stream_options.include_usage:
                events += event(reply.whole())
        except ApiError as error:
            self._metrics.count_error(error.status)
            events = event(error.body())
        await response.write_eof(f"{events}data: [DONE]\n\n".encode())
        return response

    def _news(self) -> Iterator[tuple[Choice, Delta]]:
        self._has_news.clear()
        for choice in tuple(self._open):
            generation = choice.generation
            if generation.error:
                raise generation.error
            if not generation.tokens:
                continue
            delta = choice.take_news()
            if choice.finish_reason:
                self._open.remove(choice)
                self._engine.cancel(generation)  # it knows nothing of stop strings
                self._metrics.count_end(choice.finish_reason)
                ended_s = generation.last_token_s
                self._metrics.time_answer(
                    ended_s - generation.arrived_s, ended_s - generation.first_token_s, choice.output_tokens
                )
            yield choice, delta
