"""The backends, by the name that `backend.name` takes. Each is imported only when it is opened."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.capabilities import (
    OUR_RUNTIME,
    OUR_STARTED_SERVER,
    RUNNING_SERVER,
    STARTED_SERVER,
)
from servetune.tuner.backends.pool import Pool
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.launch import check_startable
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.backend import BackendConfig


@dataclass(frozen=True)
class BackendEntry:
    capabilities: Callable[[bool], Capabilities]  # takes whether backend.url is set
    open: Callable[[BackendRequest], AbstractContextManager[Pool[Any]]]
    check: Callable[[Config], None] = lambda _: None  # refuses what it can before anything starts


def _open_our_runtime(request: BackendRequest) -> AbstractContextManager[Pool[Any]]:
    if not request.cluster_address:
        from servetune.tuner.backends.builtin import open_local

        return open_local(request)
    try:
        from servetune.tuner.backends.cluster import open_cluster
    except ModuleNotFoundError as error:
        raise BadInput(
            f"cluster.address needs {error.name}. Install servetune with its `ray` extra."
        ) from None
    return open_cluster(request)


@contextmanager
def _open_server(request: BackendRequest) -> Iterator[Pool[Any]]:
    from servetune.tuner.backends.servers.backend import ServerBackend  # aiohttp takes a third of a second

    with closing(ServerBackend(request, capabilities_of(request.config.backend))) as backend:
        yield Pool([backend])


def _engine(
    name: str, auto_values: Mapping[str, Any] | None = None, started: Capabilities = STARTED_SERVER
) -> BackendEntry:
    """One that can be started from an export, or reached at a URL."""
    # Salts decide whether a running server's cache serves our requests.
    live = (*RUNNING_SERVER.varies, *(["kv.prefix_cache"] if DIALECTS[name].takes_cache_salt else []))
    running = replace(RUNNING_SERVER, varies=live, varies_live=live)

    def capabilities(has_url: bool) -> Capabilities:
        usual = running if has_url else started
        return replace(usual, auto_values={**usual.auto_values, **(auto_values or {})})

    return BackendEntry(capabilities, _open_server, check_startable)


BACKENDS = {
    "builtin": BackendEntry(lambda _: OUR_RUNTIME, _open_our_runtime),
    "vllm": _engine("vllm", {"search.paddings": [True]}),  # it always pads
    "sglang": _engine("sglang"),
    "trtllm": _engine("trtllm"),
    "servetune": _engine("servetune", started=OUR_STARTED_SERVER),
    "openai": BackendEntry(lambda _: replace(RUNNING_SERVER, counts_drafts=False), _open_server),
}


def capabilities_of(backend: BackendConfig) -> Capabilities:
    return BACKENDS[backend.name].capabilities(bool(backend.url))
