"""Whether a server is ready, and serves the model that the prompts are tokenised for."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault, connected
from servetune.tuner.config.schema import Config

_POLL_S = 0.25


async def until_ready(endpoint: Endpoint, config: Config, ending: Callable[[], str | None]) -> None:
    """A server at backend.url is waited for only while it answers that it is not ready."""
    limit_s = config.backend.start_timeout_s
    deadline = time.monotonic() + limit_s
    while_starting = () if config.backend.url else (ServerFault,)
    while True:
        if ended := ending():
            raise ServerFault(ended)
        with suppress(*while_starting):
            if (await endpoint.get(endpoint.dialect.ready_path))[0] < 500:
                return
        if time.monotonic() > deadline:
            raise ServerFault(f"the server was not ready after {limit_s:g} s (backend.start_timeout_s)")
        await asyncio.sleep(_POLL_S)


async def check_running(config: Config) -> None:
    """Another model would take these token ids for noise, and its figures would look sound."""
    backend = config.backend
    assert backend.url
    async with connected(backend.url, DIALECTS[backend.name]) as endpoint:
        try:
            await until_ready(endpoint, config, lambda: None)
            models = await endpoint.models()
        except ServerFault as fault:
            raise BadInput(
                f"backend.url: {backend.url} cannot be used ({fault}). Check the server."
            ) from None
    listed = [str(model["id"]) for model in models]
    if backend.model and listed and backend.model not in listed:
        raise BadInput(f"backend.model: the server has no {backend.model!r}. Use one of {', '.join(listed)}.")
    sources = [str(model.get(key)) for model in models for key in ("id", "root")]
    if listed and not backend.model and not _naming(sources, config):
        raise BadInput(
            f"model.path: prompts would be tokenised for {config.model.path}, but it serves {listed[0]}. "
            f"Name its checkpoint; or, if they are one model, add backend.model={listed[0]}."
        )


async def served_name(endpoint: Endpoint, config: Config) -> str:
    listed = [str(model["id"]) for model in await endpoint.models()]
    return config.backend.model or next(iter(_naming(listed, config) or listed), config.model.path)


def _naming(names: list[str], config: Config) -> list[str]:
    def last_part(name: str) -> str:
        return PurePosixPath(name).name.lower()

    return [name for name in names if last_part(name) == last_part(config.model.path)]
