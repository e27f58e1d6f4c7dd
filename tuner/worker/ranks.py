"""One role's ranks. This process is rank 0, and starts a worker for each of the others."""

import select
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from servetune.runtime.base.errors import BadInput, PeerLost
from servetune.runtime.disaggregated.channel import Link
from servetune.runtime.engine.distributed import Team, follow
from servetune.runtime.engine.loop import Engine
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.tools.step_costs import step_costs
from servetune.tuner.config.schema import Config, ProbesConfig, Seats
from servetune.tuner.processes.loop import Report, give_up
from servetune.tuner.processes.worker import Worker, WorkerFault
from servetune.tuner.trials.trial import RequestRecord, Trial
from servetune.tuner.worker.probes import Probes
from servetune.tuner.worker.specs import Engines, Role

_GRACE_S = 5  # for this process to notice by itself that a rank is gone


@contextmanager
def sharing_the_cores(processes: int) -> Iterator[None]:
    """Processes whose threads spin on the same cores would slow each other far more than by their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // processes, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Rank:
    """Every rank of a role is asked for the same methods, in the same order."""

    engines: Engines
    engine: Engine

    def __init__(self, report: Report) -> None:
        self._report = report
        self._probes: dict[ProbesConfig, Probes] = {}

    def join(self, config: Config, seats: Seats, rank: int, rendezvous: str) -> None:
        if config.device == "cuda":
            torch.cuda.set_device(seats.gpus[rank])
        self._ranks = Ranks()
        if seats.layout.tp > 1:
            self._ranks = Ranks.connect(seats.layout, rank, rendezvous, torch.device(config.device))

    def load(self, config: Config) -> None:
        self._source = ModelSource(config.model.path, config.model.random_weights, config.model.layers)
        self.engines = Engines(config, self._source, self._ranks)

    def check_pool(self, config: Config, role: Role) -> None:
        self.engines.plan_pool(config, role)

    def open(self, trial: Trial, role: Role) -> int:
        """Returns the tokens that its pool could hold."""
        self.engine, capacity = self.engines.build(trial, role)
        return capacity

    def follow(self, leader: Link, processes: int) -> None:
        with sharing_the_cores(processes):
            follow(self.engine, leader)

    def step_costs(self, prompts: Sequence[list[int]]) -> dict[int, float]:
        return step_costs(self.engine, prompts, self._report)

    def close(self) -> None:
        del self.engine

    def probe(self, trial: Trial, records: Sequence[RequestRecord]) -> dict[str, float]:
        config = trial.config
        if config.probes not in self._probes:
            self._probes[config.probes] = Probes(config, self._source, self._report)
        return self._probes[config.probes].run(
            config, self.engines.model, self.engines.gemms(trial).eager, records
        )


class RankGroup:
    def __init__(self, config: Config, seats: Seats, report: Report) -> None:
        self.own, self._size = Rank(report), seats.layout.tp
        self._stopped = threading.Event()
        self._followers = [
            Worker(config.kernel_cache, name=f"rank {r} of {self._size}") for r in range(1, self._size)
        ]
        with tempfile.TemporaryDirectory() as folder, self._explaining():
            for rank, follower in enumerate(self._followers, 1):
                follower.start()
                follower.send(("as_rank", (1, "join", config, seats, rank, f"{folder}/store")))
                threading.Thread(target=self._watch, args=(follower.fileno(), rank), daemon=True).start()
            self.own.join(config, seats, 0, f"{folder}/store")
            self._collect()
        try:
            self.on_all(Rank.load, config)
        except BadInput:
            self.close()
            raise

    def close(self) -> None:
        self._stopped.set()
        for follower in self._followers:
            follower.stop()

    def on_all(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Calls a method of `Rank` on every rank, and returns this one's result."""
        with self._explaining(), sharing_the_cores(self._size):
            for follower in self._followers:
                follower.send(("as_rank", (self._size, method.__name__, *arguments)))
            try:
                result = method(self.own, *arguments)
            except BadInput:
                self._collect()
                raise
            self._collect()
            return result

    @contextmanager
    def opened(self, trial: Trial, role: Role) -> Iterator[tuple[Engine, int]]:
        """This rank's engine, and the tokens that its pool could hold."""
        capacity = self.on_all(Rank.open, trial, role)
        try:
            yield self.own.engine, capacity
        finally:
            if not self._stopped.is_set():
                self.on_all(Rank.close)

    @contextmanager
    def serving(self, processes: int) -> Iterator[Engine | Team]:
        """The opened engines as one. `processes` counts all that serve beside each other."""
        with self._explaining(), sharing_the_cores(processes):
            for follower in self._followers:
                follower.send(("follow_leader", (processes,)))
            try:
                yield Team(self.own.engine, self._followers) if self._followers else self.own.engine
            except BadInput:
                self._dismiss()
                raise
            self._dismiss()

    def _dismiss(self) -> None:
        for follower in self._followers:
            follower.send(None)
        self._collect()

    def _collect(self) -> None:
        """Every rank's answer, so that none is left to be taken for the next one."""
        refusals = []
        for follower in self._followers:
            try:
                follower.recv()
            except BadInput as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """When one rank fails, the others only lose touch. This raises the first one's fault."""
        try:
            yield
        except BadInput:
            raise
        except Exception as error:
            self._stopped.set()
            faults = [error, *self._last_words()] if isinstance(error, PeerLost | WorkerFault) else [error]
            self.close()
            raise next((f for f in faults if PeerLost.WORDS not in str(f)), error) from None

    def _last_words(self) -> Iterator[WorkerFault]:
        for follower in self._followers:
            try:
                while follower.running and follower.poll(0.2):
                    follower.recv()
            except WorkerFault as fault:
                yield fault

    def _watch(self, descriptor: int, rank: int) -> None:
        """NCCL waits for a dead rank for ever, and this process with it."""
        hang_up = select.poll()
        hang_up.register(descriptor, select.POLLHUP)
        while not (self._stopped.is_set() or hang_up.poll(1000)):
            pass
        if not self._stopped.wait(_GRACE_S):
            give_up(f"the rank {rank} of {self._size} died")
