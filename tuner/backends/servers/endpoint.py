"""One server's HTTP interface."""

import asyncio
import json
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from servetune.tuner.backends.servers.dialects import Dialect
from servetune.tuner.trials.measurement import DraftCounts

KEY_VARIABLE = "SERVETUNE_API_KEY"
_SHORT_CALL = aiohttp.ClientTimeout(total=30)
_LONGEST_LINE = 1 << 24  # a first chunk may echo the whole prompt
_LONGEST_REASON = 200


class ServerFault(Exception):
    pass


@dataclass
class Reply:
    """Times are perf_counter's."""

    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    tokens: int | None = None  # by the server's own count
    first_token_at: float | None = None
    last_token_at: float = 0.0
    finish_reason: str | None = None
    tally: DraftCounts | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Endpoint:
    url: str
    dialect: Dialect
    metrics_url: str | None
    session: aiohttp.ClientSession

    async def get(self, path: str) -> tuple[int, Any]:
        """The status, and the body if it is JSON."""
        try:
            async with self.session.get(
                self.url + path, timeout=_SHORT_CALL, allow_redirects=False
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

    async def counters(self) -> DraftCounts | None:
        """None if they cannot be read, or count no drafts."""
        path = self.dialect.metrics_path
        if not path:
            return None
        samples = defaultdict(list)
        try:
            # vLLM and SGLang may redirect /metrics to /metrics/.
            async with self.session.get(self.metrics_url or self.url + path, timeout=_SHORT_CALL) as response:
                response.raise_for_status()
                for family in text_string_to_metric_families(await response.text()):
                    for sample in family.samples:
                        samples[sample.name].append(sample)
            return self.dialect.of_server(samples)
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError):
            return None

    async def complete(self, body: Mapping[str, Any], timeout_s: float) -> Reply:
        """`timeout_s` bounds the wait for each next token. Comments that keep a stream open do not count."""
        reply, loop = Reply(), asyncio.get_running_loop()
        try:
            async with (
                asyncio.timeout(timeout_s) as deadline,
                self.session.post(f"{self.url}/v1/completions", json=body, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise ServerFault(f"HTTP {response.status}: {await response.text(errors='replace')}")
                async for line in response.content:
                    data = line[5:].strip() if line.startswith(b"data:") else b""
                    if data not in (b"", b"[DONE]") and self._take(json.loads(data), reply):
                        deadline.reschedule(loop.time() + timeout_s)
            _check_whole(reply, body["max_tokens"])
        except TimeoutError:
            reply.failure = f"no token came for {timeout_s:g} s (backend.timeout_s)"
        except (aiohttp.ClientError, ServerFault) as error:
            reply.failure = _reason(error)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reply.failure = f"a chunk is not a completion ({_reason(error)})"
        return reply

    def _take(self, chunk: Mapping[str, Any], reply: Reply) -> bool:
        """Says whether the chunk brought tokens. It may bring any number, so chunks are never counted."""
        if chunk.get("error") or chunk.get("object") == "error":
            raise ServerFault(f"the stream reported {chunk.get('error') or chunk.get('message')}")
        tokens = (chunk.get("usage") or {}).get("completion_tokens")
        if tokens is not None:
            reply.tokens = int(tokens)
        reply.tally = self.dialect.of_request(chunk) or reply.tally
        choice = (chunk.get("choices") or [{}])[0]
        text, ids, finish = (
            choice.get("text") or "",
            choice.get("token_ids") or [],
            choice.get("finish_reason"),
        )
        if grew := bool(text or ids or finish):
            reply.last_token_at = time.perf_counter()
            reply.first_token_at = reply.first_token_at or reply.last_token_at
            reply.pieces.append(text)
            reply.token_ids += ids
            reply.finish_reason = finish or reply.finish_reason
        return grew


def _check_whole(reply: Reply, max_tokens: int) -> None:
    if reply.finish_reason is None:
        raise ServerFault("the stream ended before its last token")
    if reply.finish_reason not in ("stop", "length"):
        raise ServerFault(f"the server ended the request with {reply.finish_reason!r}")
    if reply.tokens is None and not reply.token_ids:
        raise ServerFault("the stream holds no usage, so its tokens cannot be counted")
    reply.tokens = len(reply.token_ids) if reply.tokens is None else reply.tokens
    if not 0 <= reply.tokens <= max_tokens:
        raise ServerFault(f"the server counts {reply.tokens} tokens, and {max_tokens} were asked for")


def _reason(error: Exception) -> str:
    text = " ".join((str(error) or type(error).__name__).split())
    key = os.environ.get(KEY_VARIABLE)
    return (text.replace(key, "***") if key else text)[:_LONGEST_REASON]


@asynccontextmanager
async def connected(url: str, dialect: Dialect, metrics_url: str | None = None) -> AsyncIterator[Endpoint]:
    # uvicorn drops a connection after 5 idle seconds, which would fail a request sent just then.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    key = os.environ.get(KEY_VARIABLE)
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(), read_bufsize=_LONGEST_LINE
    ) as session:
        yield Endpoint(url.rstrip("/").removesuffix("/v1"), dialect, metrics_url, session)
