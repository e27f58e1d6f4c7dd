"""One server's HTTP interface."""

import asyncio
import json
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from servetune.runtime.server.settings import KEY_VARIABLE
from servetune.tuner.backends.servers.dialects import Counters, Dialect
from servetune.tuner.backends.servers.reply import Reply, Unanswered
from servetune.tuner.base.secrets import masked

_SHORT_CALL_S = 30
_SHORT_CALL = aiohttp.ClientTimeout(_SHORT_CALL_S)
_LONGEST_LINE = 1 << 24  # a first chunk may echo the whole prompt
_LONGEST_REASON = 200
_WAIT_FOR_DONE_S, _WAIT_AFTER_DONE_S = 2.0, 0.003


class ServerFault(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: str
    dialect: Dialect
    metrics_url: str | None
    session: aiohttp.ClientSession
    key: str | None = None

    async def get(self, path: str) -> tuple[int, Any]:
        """The status, and the body if it is JSON."""
        return await self._call("GET", path)

    async def post(
        self, path: str, body: object, headers: Mapping[str, str], timeout_s: float = _SHORT_CALL_S
    ) -> tuple[int, Any]:
        return await self._call("POST", path, timeout_s, json=body, headers=headers)

    async def _call(
        self, method: str, path: str, timeout_s: float = _SHORT_CALL_S, **options: Any
    ) -> tuple[int, Any]:
        try:
            async with self.session.request(
                method,
                self.url + path,
                timeout=aiohttp.ClientTimeout(timeout_s),
                allow_redirects=False,
                **options,
            ) as response:
                is_json = response.content_type == "application/json" and await response.read()
                return response.status, await response.json() if is_json else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerFault(_reason(error)) from None

    async def models(self) -> list[Mapping[str, Any]]:
        """A router may list none."""
        status, body = await self.get("/v1/models")
        if status in (401, 403):
            raise ServerFault(f"HTTP {status}; put its key in the variable {KEY_VARIABLE}")
        listed = body.get("data") if status == 200 and isinstance(body, dict) else None
        return [model for model in listed or () if isinstance(model, dict) and "id" in model]

    async def version(self) -> str | None:
        if not self.dialect.version_path:
            return None
        _, body = await self.get(self.dialect.version_path)
        return str(body["version"]) if isinstance(body, dict) and "version" in body else None

    async def counters(self) -> Counters:
        """Each is None if it cannot be read, or is not counted."""
        path = self.dialect.metrics_path
        if not path:
            return Counters()
        samples = defaultdict(list)
        try:
            # vLLM and SGLang may redirect /metrics to /metrics/.
            async with self.session.get(self.metrics_url or self.url + path, timeout=_SHORT_CALL) as response:
                response.raise_for_status()
                for family in text_string_to_metric_families(await response.text()):
                    for sample in family.samples:
                        samples[sample.name].append(sample)
            return self.dialect.counters(samples)
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError):
            return Counters()

    async def complete(self, body: Mapping[str, Any], timeout_s: float) -> Reply:
        """`timeout_s` bounds the wait for each next token. Comments that keep a stream open do not count."""
        reply = Reply(body["max_tokens"])
        try:
            try:
                await self._stream(body, timeout_s, reply)
            except (TimeoutError, aiohttp.ClientError) as error:
                if not reply.has_ended:
                    raise
                reply.left_open = isinstance(error, TimeoutError)
            reply.check_whole()
        except TimeoutError:
            reply.failure = f"no token came for {timeout_s:g} s (backend.timeout_s)"
        except (aiohttp.ClientError, Unanswered) as error:
            reply.failure = _reason(error)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reply.failure = f"a chunk is not a completion ({_reason(error)})"
        return reply

    async def _stream(self, body: Mapping[str, Any], timeout_s: float, reply: Reply) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(timeout_s) as deadline,
            self.session.post(f"{self.url}/v1/completions", json=body, allow_redirects=False) as response,
        ):
            reply.status = response.status
            if response.status != 200:
                raise Unanswered(f"HTTP {response.status}: {await response.text(errors='replace')}")
            async for line in response.content:
                data = line[5:].strip() if line.startswith(b"data:") else b""
                if data == b"[DONE]":
                    reply.is_done = True
                    await _await_the_end(response)
                    return
                if not data:
                    continue
                event = json.loads(data)
                if reply.take(event, time.perf_counter()):
                    deadline.reschedule(loop.time() + timeout_s)
                reply.tally = self.dialect.of_request(event) or reply.tally
                if reply.has_ended:
                    deadline.reschedule(loop.time() + min(timeout_s, _WAIT_FOR_DONE_S))


async def _await_the_end(response: aiohttp.ClientResponse) -> None:
    """Only a response that has ended leaves its connection to the next request. Some never end."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_WAIT_AFTER_DONE_S):
            await response.content.wait_eof()


def _reason(error: Exception) -> str:
    return masked(" ".join((str(error) or type(error).__name__).split()))[:_LONGEST_REASON]


@asynccontextmanager
async def connected(
    url: str, dialect: Dialect, metrics_url: str | None = None, key: str | None = None
) -> AsyncIterator[Endpoint]:
    # uvicorn drops a connection after 5 idle seconds, which would fail a request sent just then.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    key = key or os.environ.get(KEY_VARIABLE)
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(), read_bufsize=_LONGEST_LINE
    ) as session:
        yield Endpoint(url.rstrip("/").removesuffix("/v1"), dialect, metrics_url, session, key)
