"""From a config to a running server, in the order that refuses bad input soonest."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.runtime.server.settings import KEY_VARIABLE, ServerSettings
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import say
from servetune.tuner.base.files import check_writable
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serve import ServeConfig
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE
from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.server import Server
from servetune.tuner.jobs.settling import settled_on
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import DeviceService, EngineService, FrontService, TileService
from servetune.tuner.processes.worker import FRONT_MODULE, Worker, WorkerFault
from servetune.tuner.trials.failure import Failure, RunFailed


@contextmanager
def started_server(given: GivenConfig) -> Iterator[Server]:
    early = given.provisional
    tile_source, key = TileSource(early), _key()
    check_writable("home", early.home)
    with (
        _listener(early.serve) as listener,
        closing(Worker(early.kernel_cache, name="engine")) as engine,
        closing(Worker(early.kernel_cache, FRONT_MODULE, "HTTP front")) as front,
        _faults_ending_the_run(),
    ):
        host, port = listener.getsockname()[:2]
        if not (key or ipaddress.ip_address(host).is_loopback):
            _tell(
                RunWarning("no_key", f"Anyone who can reach {host} may use this server. Set {KEY_VARIABLE}.")
            )
        front.start()  # it imports while the engine's process does
        backend = BuiltinBackend(engine, early.worker.timeout_s)
        environment = backend.claim_device(given.as_given("device"))
        config = settled_on(backend, given)
        context, notices = backend.ask(call_of(EngineService.context, config))
        _tell(*notices, *_notices_on(config, given))
        settings = _settings(config, given, context, key)
        fronts_end, engines_end = socket.socketpair()
        with fronts_end, engines_end:
            front.send(call_of(FrontService.serve, config.model, settings), listener, fronts_end)
            listener.close()  # so that the port goes when the front does
            backend.lock_gpus(config)
            tiles = _usable_tiles(backend, config, tile_source)
            say(f"Loading {config.model.path} on {environment.device}")
            engine.send(call_of(EngineService.serve, config, context, tiles), engines_end)
        server = Server(
            settings.names[0], f"http://{f'[{host}]' if ':' in host else host}:{port}", engine, front
        )
        _tell(*server.until_ready())
        yield server


@contextmanager
def _faults_ending_the_run() -> Iterator[None]:
    try:
        yield
    except WorkerFault as fault:
        raise RunFailed(str(fault)) from None


def _key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not key.strip():
        _tell(RunWarning("no_key", f"{KEY_VARIABLE} is empty, so no key is checked."))
    return key.strip() if key else None


def _listener(serve: ServeConfig) -> socket.socket:
    """It listens from now on, so that no other server takes the port while the weights load."""
    host = serve.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, 0), family=family).close()
    except (OSError, TypeError):
        raise BadInput(
            f"serve.host: {host} is no address of this machine. Use 127.0.0.1 or 0.0.0.0."
        ) from None
    try:
        return socket.create_server((host, serve.port), family=family, backlog=socket.SOMAXCONN)
    except OSError:
        raise BadInput(f"serve.port: {serve.port} is in use or not allowed. Choose another.") from None


def _settings(config: Config, given: GivenConfig, context: int, key: str | None) -> ServerSettings:
    serve, batch = config.serve, config.engine.max_batch * config.parallel.layout.replicas
    return ServerSettings(
        names=(serve.name,) if serve.name else (given.as_given("model.path"), config.model.path),
        root=config.model.path,
        context=context,
        draft_length=config.draft.tokens,
        most_sequences=batch + serve.max_queue,
        max_body_bytes=max(int(serve.max_body_mb * 1e6), 1),
        drain_s=serve.drain_s,
        stall_s=config.worker.timeout_s,
        key=key,
    )


def _usable_tiles(backend: BuiltinBackend, config: Config, source: TileSource) -> Tiles:
    """Those that were tuned elsewhere are checked at every start, since a server keeps no store."""
    weights = {shape for shape, _ in backend.ask(call_of(TileService.gemms, config))}
    given = source.usable(weights, backend.environment)
    _tell(*given.notes)
    tiles = dict(given.tiles)
    runs_tiles = config.gemm.backend != "native" and config.model.dtype == "bfloat16"
    if unchecked := tuple((s, tiles[s]) for s in given.foreign if runs_tiles and s.at(1) in weights):
        backend.attempt(call_of(TileService.compile, unchecked))
    for shape, tile in unchecked:
        found = backend.attempt(call_of(TileService.time, shape, tile, config.gemm.activations))
        if isinstance(found, Failure):
            text = f"{shape} runs on its default tile, since {tiles.pop(shape)} {found}."
            _tell(RunWarning("tiles_unused", text))
    backend.ask(call_of(DeviceService.gpu_ids))  # it replaces a worker that a tile has brought down
    return tuple(tiles.items())


def _notices_on(config: Config, given: GivenConfig) -> Iterator[Notice]:
    if config.gemm.backend != given.as_given("gemm.backend"):
        yield f"{BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}."
    if config.fault != "none":
        yield f"fault={config.fault} is injected. This server has a deliberate defect."
    if config.model.random_weights:
        yield "The weights are random, so the answers mean nothing."


def _tell(*notices: Notice) -> None:
    for notice in notices:
        if isinstance(notice, RunWarning):
            say(f"Warning ({notice.code}): {notice.text}", "bold yellow")
        else:
            say(notice, "yellow")
