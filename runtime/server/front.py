"""A server's HTTP side. It serves until it is told to stop or its engine dies, and then drains."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from servetune.runtime.server.api import BAD_HTTP, CLIENT_PATIENCE_S, Api
from servetune.runtime.server.engine_client import EngineClient
from servetune.runtime.server.intake import Intake
from servetune.runtime.server.metrics import Metrics
from servetune.runtime.server.settings import ServerSettings

_BACKLOG = 4096
_FAREWELL_S = 2  # for clients to be told that their requests are lost


async def serve_http(
    intake: Intake,
    settings: ServerSettings,
    listener: socket.socket,
    link: socket.socket,
    on_ready: Callable[[], None],
    stop: asyncio.Future[None],
) -> str | None:
    """`link` leads to an `EngineLoop`. Returns why requests were lost, or None after a clean end."""
    metrics = Metrics(settings.names[0], settings.draft_length)
    _, engine = await asyncio.get_running_loop().create_unix_connection(
        lambda: EngineClient(metrics, settings.stall_s), sock=link
    )
    engine.ready.add_done_callback(lambda _: on_ready())
    api = Api(intake, engine, metrics, settings)
    # The kernel then drops a client that takes nothing, which would hold its places for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CLIENT_PATIENCE_S)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # A handler is cancelled when its client goes, and so frees that client's pages.
    runner = web.AppRunner(
        api.application(), handler_cancellation=True, access_log=None, shutdown_timeout=0.5
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        endings: list[asyncio.Future[Any]] = [stop, engine.fault]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        api.is_draining = True
        is_drained = await _drained(api, _FAREWELL_S if engine.fault.done() else settings.drain_s)
        if not is_drained:
            api.has_ended = True
            engine.fail_all("The server shut down before this request was finished.")
            await _drained(api, _FAREWELL_S)
        if engine.fault.done():
            return engine.fault.result()
        return None if is_drained else f"requests were still unfinished after {settings.drain_s:g} s"
    finally:
        await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Bad HTTP gets a 400. Its traceback would flood the log, and may quote a header that holds the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], BAD_HTTP))


async def _drained(api: Api, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(api.admission.is_empty.wait(), timeout_s)
    return api.admission.is_empty.is_set()
