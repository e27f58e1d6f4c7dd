"""The routes, and what guards them."""

import asyncio
import hmac
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from servetune import __version__
from servetune.runtime.server.admission import Admission
from servetune.runtime.server.answering import Answering
from servetune.runtime.server.engine_client import EngineClient
from servetune.runtime.server.errors import ApiError, unavailable
from servetune.runtime.server.intake import Intake
from servetune.runtime.server.metrics import Metrics
from servetune.runtime.server.order import Order
from servetune.runtime.server.replies import ChatReply, CompletionReply, Json, Reply
from servetune.runtime.server.settings import ServerSettings

CLIENT_PATIENCE_S = 60  # for a body to come, and for a client to take any of its reply
BAD_HTTP = (web.RequestPayloadError, HttpProcessingError)
_MAIN_ROUTES = "This server takes POST /v1/chat/completions, POST /v1/completions and GET /v1/models."
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Api:
    def __init__(
        self, intake: Intake, engine: EngineClient, metrics: Metrics, settings: ServerSettings
    ) -> None:
        self._intake, self._engine, self._metrics, self._settings = intake, engine, metrics, settings
        self.admission = Admission(settings.most_sequences)
        self.is_draining = self.has_ended = False
        self._created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guarded], client_max_size=self._settings.max_body_bytes)
        app.add_routes(
            [
                web.post("/v1/completions", partial(self._answer, self._intake.completion, CompletionReply)),
                web.post("/v1/chat/completions", partial(self._answer, self._intake.chat, ChatReply)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", self._exposition),
                web.get("/version", self._version),
            ]
        )
        return app

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, and gives every error OpenAI's form."""
        try:
            if request.path.startswith("/v1"):
                self._check_key(request)
            return await handler(request)
        except ApiError as refusal:
            return self._refused(refusal)
        except web.HTTPException as error:
            message = f"{request.method} {request.path[:200]}: {error.reason}. {_MAIN_ROUTES}"
            return self._refused(ApiError(message, status=error.status))
        except ConnectionError:
            return web.Response(status=499)  # which nobody is left to read
        except Exception:
            traceback.print_exc()
            if request.writer.output_size:  # a stream has begun, and can only be broken off
                raise
            return self._refused(ApiError("The server failed on this request. Its log says why.", status=500))

    def _refused(self, error: ApiError) -> web.Response:
        self._metrics.count_error(error.status)
        return web.json_response(
            error.body(), status=error.status, headers=_HEADERS_BY_STATUS.get(error.status)
        )

    def _check_key(self, request: web.Request) -> None:
        if key := self._settings.key:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            ours, theirs = (text.encode(errors="surrogateescape") for text in (key, given.strip()))
            if not (hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise ApiError(message, status=401, code="invalid_api_key")

    def _check_engine(self) -> None:
        if self._engine.fault.done():
            raise unavailable(f"The server is going down, since {self._engine.fault.result()}.")
        if not self._engine.ready.done():
            raise unavailable("The model is still loading.")
        if self.has_ended:
            raise unavailable("The server has shut down.")

    def _check_open(self) -> None:
        self._check_engine()
        if self.is_draining:
            raise unavailable("The server is shutting down.")

    async def _answer(
        self, read: Callable[[bytes], Order], kind: type[Reply], request: web.Request
    ) -> web.StreamResponse:
        arrived_s, vocabulary = time.monotonic(), self._intake.vocabulary
        self._check_open()
        with self.admission.holding(1):  # before the body, so that a full server reads none
            order = await asyncio.to_thread(read, await self._body(request))
            self._check_engine()
            with (
                self.admission.holding(len(order.sequences) - 1),
                closing(Answering(order, self._engine, self._metrics, vocabulary, arrived_s)) as answering,
            ):
                send = answering.send_stream if order.body.stream else answering.send_whole
                return await send(request, kind(order, answering.choices, vocabulary, self._settings))

    async def _body(self, request: web.Request) -> bytes:
        most = self._settings.max_body_bytes
        try:
            if (request.content_length or 0) <= most:
                async with asyncio.timeout(CLIENT_PATIENCE_S):
                    return await request.read()
        except web.HTTPRequestEntityTooLarge:  # it came in chunks, or compressed
            pass
        except TimeoutError:
            raise ApiError(f"The body did not come within {CLIENT_PATIENCE_S} s.", status=408) from None
        except BAD_HTTP:
            raise ApiError("The body is not encoded as its headers say.") from None
        raise ApiError(f"The body is over the limit of {most} bytes.", status=413)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._intake.check_model(request.match_info["name"])
        return web.json_response(self._model_card())

    def _model_card(self) -> Json:
        settings = self._settings
        card = {"id": settings.names[0], "object": "model", "created": self._created, "owned_by": "servetune"}
        return card | {"root": settings.root, "max_model_len": settings.context}

    async def _health(self, _: web.Request) -> web.Response:
        try:
            self._check_open()
        except ApiError as error:  # a probe is no request, and so is not counted
            return web.json_response(error.body(), status=error.status)
        return web.Response()

    async def _exposition(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.exposition(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": __version__})
