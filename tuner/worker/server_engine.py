"""The process that holds a server's engine."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.scheduling.scheduler import reach
from servetune.runtime.server.engine_loop import EngineLoop
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.loop import received_socket
from servetune.tuner.processes.services import EngineService
from servetune.tuner.worker.roles import Roles
from servetune.tuner.worker.specs import Demand, open_source, role_specs


class ServerEngine(EngineService):
    def __init__(self, connection: Connection, before_serving: Callable[[], None]) -> None:
        self._connection, self._before_serving = connection, before_serving

    def context(self, config: Config) -> tuple[int, list[Notice]]:
        limit, asked = open_source(config.model).context_limit, config.serve.context
        if asked and asked > limit:
            raise BadInput(f"serve.context: the model's limit is {limit}. Use that at most, or null.")
        pools = {"kv.pages": (config.kv.pages, config.kv.page_size)}
        if config.arm.name == "disaggregated":
            pools["context.kv_pages"] = config.context.kv_pages, config.context.page_size
        spare = reach(0, config.draft.tokens)
        held = {key: pages * size - spare for key, (pages, size) in pools.items() if pages}
        key = min(held, key=held.__getitem__, default=None)
        if asked or not key or not 2 <= held[key] < limit:
            return asked or limit, []
        return held[key], [f"A request may have {held[key]} tokens, since {key} holds no more."]

    def serve(self, config: Config, context: int, tiles: Tiles) -> None:
        # A service manager signals every process, and the command decides when they end. Ranks inherit this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        link = received_socket(self._connection)
        self._before_serving()
        specs = role_specs(config, Demand(context, context - 1, samples=True), tiles)
        with ExitStack() as stack:
            try:
                roles = Roles(config, specs, lambda _: None)
                engine, _, _ = stack.enter_context(roles.serving(config, specs))
            except BadInput as refusal:
                hint = (
                    f" Requests have up to {context} tokens (serve.context)."
                    if "pages" in str(refusal)
                    else ""
                )
                raise BadInput(f"{refusal}{hint}") from None
            self._connection.send(("ready", list(roles.warnings(config, context))))
            with link:  # it closes first, so that clients hear of a fault before any clean-up
                EngineLoop(engine, link).run(while_idle=roles.check_alive)
