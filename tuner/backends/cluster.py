"""Workers on a Ray cluster. An actor holds a GPU, and keeps the same worker process that a local run has."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.pool import Pool, Turns
from servetune.tuner.backends.ray_start import tell_of_metadata_queries
from servetune.tuner.base.console import say
from servetune.tuner.base.urls import redacted, scrubbed
from servetune.tuner.config.schema import Config
from servetune.tuner.processes import worker as process
from servetune.tuner.processes.calls import Call
from servetune.tuner.processes.worker import Worker, WorkerFault, WorkerGone, WorkerLost
from servetune.tuner.trials.measurement import Environment
from servetune.tuner.trials.trial import Progress

_POLL_S = 0.5

_Answer = TypeVar("_Answer")


class RayWorker:
    """Stands in for a `Worker`. Progress stays on its node, where it still resets the deadline."""

    def __init__(self, kernel_cache: Path, gpus: int, turns: Turns, start_timeout_s: float) -> None:
        self._kernel_cache, self._gpus = kernel_cache, gpus
        self._turns, self._start_timeout_s = turns, start_timeout_s
        self._actor: Any = None
        self.running = False

    def call(
        self, call: Call[_Answer], timeout_s: float | None = None, progress: Progress | None = None
    ) -> _Answer:
        return cast(_Answer, self._answer(self._started().call.remote(call, timeout_s)))

    def lock_gpus(self, ids: Sequence[str]) -> None:
        self._answer(self._started().lock_gpus.remote(ids))

    def stop(self) -> None:
        """The actor stays, and keeps its GPUs."""
        if self._actor:
            self._answer(self._actor.stop.remote())
        self.running = False

    def close(self) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._actor, self.running = None, False

    def _started(self) -> Any:
        if not self._actor:
            actors: Any = ray.remote(Worker).options(
                num_cpus=1, num_gpus=self._gpus, scheduling_strategy="SPREAD"
            )
            self._actor = actors.remote(self._kernel_cache, process.HOST_MODULE)
            self._answer(self._actor.start.remote(), time.monotonic() + self._start_timeout_s)
        self.running = True
        return self._actor

    def _answer(self, pending: Any, deadline: float = float("inf")) -> Any:
        while time.monotonic() < deadline:
            try:
                with self._turns.waiting():
                    return ray.get(pending, timeout=_POLL_S)
            except GetTimeoutError:
                continue
            except RayTaskError as error:
                self.running = not isinstance(error.cause, WorkerFault)
                raise error.cause from None
            except RayError as error:
                self.close()
                raise WorkerLost(" ".join(str(error).split())) from None
        self.close()
        raise WorkerGone(
            f"Ray had no room for a worker within {self._start_timeout_s:g} s (worker.timeout_s)"
        )


@contextmanager
def open_cluster(request: BackendRequest) -> Iterator[Pool[BuiltinBackend]]:
    """Workers that are alike in device and versions, so that their timings can be compared."""
    config, wanted_device, many = request.config, request.device, request.shares_work
    assert request.cluster_address
    with _connected(request.cluster_address), ExitStack() as backends:
        gpus, room = _room(config, wanted_device)
        count, turns = min(config.cluster.workers or room, room) if many else 1, Turns()
        if many and count < (config.cluster.workers or 0):
            say(f"The cluster has room for {count} of the {config.cluster.workers} workers.", "yellow")

        def new_backend() -> BuiltinBackend:
            worker = RayWorker(config.kernel_cache, gpus, turns, config.worker.timeout_s)
            backends.callback(worker.close)
            return BuiltinBackend(worker, config.worker.timeout_s)

        # A worker on another device keeps its GPU until enough are found, or the next would land there too.
        found: dict[BuiltinBackend, Environment] = {}
        chosen: list[BuiltinBackend] = []
        while batch := min(count - len(chosen), room - len(found)):
            starting = Pool([new_backend() for _ in range(batch)], turns)
            found |= starting.on_each(lambda backend: (backend, backend.claim_device(wanted_device)))
            chosen = [
                b for b, environment in found.items() if config.cluster.device in (None, environment.device)
            ]
            room -= batch - len(starting.backends)
        _check_alike([found[backend] for backend in chosen], list(found.values()))
        for backend in found.keys() - set(chosen):
            backend.close()
        say(f"Ray workers: {len(chosen)}")
        yield Pool(chosen, turns)


def _room(config: Config, wanted_device: str) -> tuple[int, int]:
    """GPUs for each worker, and how many workers fit. If none is free now, one waits."""
    total, free = ray.cluster_resources(), ray.available_resources()
    if wanted_device == "cpu" or (wanted_device == "auto" and not total.get("GPU")):
        nodes = sum(node["Alive"] for node in ray.nodes())
        return 0, max(int(free.get("CPU", 0)) if config.cluster.workers else nodes, 1)
    if not total.get("GPU"):
        raise BadInput("device: the Ray cluster has no GPU. Use device=cpu, or another cluster.address.")
    gpus = 1 + max(config.changed({"device": "cuda"}).gpus)
    return gpus, max(int(free.get("GPU", 0)) // gpus, 1)


def _check_alike(chosen: Sequence[Environment], found: Sequence[Environment]) -> None:
    devices = ", ".join(sorted({repr(environment.device) for environment in found}))
    if not chosen:
        raise BadInput(f"cluster.device: no free worker has that device. Name one of {devices}.")
    for other in chosen:
        if other.device != chosen[0].device:
            raise BadInput(f"cluster.device: timings from {devices} cannot be mixed. Name one of them.")
        for name, version in other.versions.items():
            first = chosen[0].versions.get(name)
            if version != first:
                raise BadInput(
                    f"cluster.address: its nodes have {name} {first} and {version}. Make them alike."
                )


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # Hydra's Ray launcher is running this job
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    tell_of_metadata_queries(address)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if "/" not in address and ":" in address:  # Ray would retry a dead address for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        options = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, RuntimeError, ValueError, OverflowError) as error:
        raise BadInput(
            f"cluster.address: no Ray cluster can be used at {redacted(address)} "
            f"({scrubbed(error, address)}). Start one, or use null."
        ) from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without keeping the best so far
    try:
        yield
    finally:
        ray.shutdown()
