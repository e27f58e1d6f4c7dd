"""The servers that a job starts. One runs at a time, and it may serve several trials."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from servetune.runtime.base.notices import RunWarning
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault, connected
from servetune.tuner.backends.servers.launch import Started, started, version_to_start
from servetune.tuner.backends.servers.live import set_limits
from servetune.tuner.backends.servers.readiness import until_ready
from servetune.tuner.base.console import say
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import LiveLimits, Measurement, ServerUse
from servetune.tuner.trials.trial import SharedServer, Trial
from servetune.vllm_plugin.names import GEMM_MARK, GEMM_VARIABLE

Work = Callable[[Endpoint], Awaitable[Measurement | Failure]]

_OUR_GEMM_IS_UNUSED = RunWarning(
    "gemm_unused",
    f"{GEMM_VARIABLE} is on, but servetune's GEMM did not run. The model needs MXFP8 linear layers, "
    "--linear-backend must be auto, and a vLLM in a container needs servetune installed there.",
)


class StartedServers:
    def __init__(self, deployment_of: Callable[[Config], Deployment]) -> None:
        self._deployment_of, self._held = deployment_of, ExitStack()
        self._running: tuple[SharedServer, Started] | None = None
        self._is_ready = False
        self.starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._running, self._is_ready = None, False
        self._held.close()

    def measure(self, trial: Trial, work: Work) -> Measurement | Failure:
        wanted = trial.server or SharedServer(trial.config)
        if not (trial.server and self._running and self._running[0].is_same_start(wanted)):
            self.stop()
        began = time.monotonic()
        server = self._running[1] if self._running else self._start(wanted)
        limits = None
        try:
            outcome, limits = asyncio.run(self._once_ready(server, wanted, work))
        except ServerFault as fault:
            outcome = Failure(f"{fault}. See {server.log}", of_a_start=not self._is_ready)
        if ending := server.ending():
            written_for = f"Its settings were for release {version_to_start(trial.config)} (backend.version)"
            outcome = Failure(f"{ending}. {written_for}. See {server.log}", of_a_start=not self._is_ready)
        # With no salt, only a fresh start gives the next trial a cold cache.
        is_spent = trial.config.kv.prefix_cache and not DIALECTS[trial.config.backend.name].takes_cache_salt
        if not trial.server or is_spent or (isinstance(outcome, Failure) and not outcome.pruned):
            self.stop()
        if isinstance(outcome, Failure):
            return outcome
        lacks_our_gemm = server.wants_our_gemm and GEMM_MARK.encode() not in server.log.read_bytes()
        notes = (*outcome.notes, *([_OUR_GEMM_IS_UNUSED] if lacks_our_gemm else []))
        return replace(
            outcome, notes=notes, server=ServerUse(bool(wanted.limits), time.monotonic() - began, limits)
        )

    def _start(self, wanted: SharedServer) -> Started:
        self.starts += 1
        server = self._held.enter_context(
            started(self._deployment_of(wanted.config), wanted.limits is not None)
        )
        say(f"Starting {DIALECTS[wanted.config.backend.name].title}. Its log is {server.log}")
        self._running = wanted, server
        return server

    async def _once_ready(
        self, server: Started, wanted: SharedServer, work: Work
    ) -> tuple[Measurement | Failure, LiveLimits | None]:
        async with connected(
            server.url, DIALECTS[wanted.config.backend.name], key=server.api_key
        ) as endpoint:
            await until_ready(endpoint, wanted.config, server.ending)
            self._is_ready, limits = True, None
            if server.live_secret:
                limits = await set_limits(endpoint, server.live_secret, wanted.limits or {})
            return await work(endpoint), limits
