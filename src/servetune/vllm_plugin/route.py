"""The route by which the tuner reaches the scheduler. Without this start's secret, it is not there."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from servetune.vllm_plugin.names import LIVE_PATH, SECRET_HEADER

_App = Callable[[Any, Any, Any], Awaitable[None]]


def install(secret: str) -> None:
    """vLLM's own ways to add a route take a flag or turn other plugins off, which changes the server."""
    build = FastAPI.build_middleware_stack
    FastAPI.build_middleware_stack = lambda self: with_route(build(self), secret)


def with_route(app: _App, secret: str) -> _App:
    async def routed(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"] == LIVE_PATH:
            request = Request(scope, receive)
            if hmac.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode()):
                core = request.app.state.engine_client.engine_core
                answer = await core.call_utility_async(
                    "servetune_set_limits", (await request.body()).decode()
                )
                await Response(answer, media_type="application/json")(scope, receive, send)
                return
        await app(scope, receive, send)

    return routed
