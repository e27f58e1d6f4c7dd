"""One role's ranks. This process is rank 0, and starts a worker for each of the others."""

import select
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from servetune.runtime.base.errors import BadInput, PeerLost
from servetune.runtime.engine.distributed import DistributedEngine
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSpec
from servetune.tuner.config.schema import Config, RolePlacement
from servetune.tuner.processes.calls import Call, call_of
from servetune.tuner.processes.loop import give_up
from servetune.tuner.processes.worker import Worker, WorkerFault
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.rank import FollowingRank, Rank, sharing_the_cores

_GRACE_S = 5  # for this process to notice by itself that a rank is gone

_Answer = TypeVar("_Answer")


class RankGroup:
    def __init__(self, config: Config, role: RolePlacement, report: Progress) -> None:
        self._size = role.layout.tp
        self._stopped = threading.Event()
        self._followers = [
            Worker(config.kernel_cache, name=f"rank {r} of {self._size}") for r in range(1, self._size)
        ]
        with tempfile.TemporaryDirectory() as folder, self._explaining():
            for rank, follower in enumerate(self._followers, 1):
                follower.start()
                follower.send(call_of(FollowingRank.join, config, role, rank, f"{folder}/store"))
                threading.Thread(target=self._watch, args=(follower.fileno(), rank), daemon=True).start()
            self.own = Rank(config, role, 0, f"{folder}/store", report)
            self._collect()
        try:
            self.on_all(call_of(Rank.load))
        except BadInput:
            self.close()
            raise

    def close(self) -> None:
        self._stopped.set()
        for follower in self._followers:
            follower.stop()

    def on_all(self, call: Call[_Answer]) -> _Answer:
        """Calls a method of `Rank` on every rank, and returns this one's result."""
        with self._explaining(), sharing_the_cores(self._size):
            for follower in self._followers:
                follower.send(call_of(FollowingRank.run, call, self._size))
            try:
                result = call.on(self.own)
            except BadInput:
                self._collect()
                raise
            self._collect()
            return result

    @contextmanager
    def opened(self, spec: EngineSpec, kind: type[Engine] = Engine) -> Iterator[tuple[Engine, int]]:
        """This rank's engine, and the tokens that its pool could hold."""
        capacity = self.on_all(call_of(Rank.open, spec, kind))
        try:
            yield self.own.engine, capacity
        finally:
            if not self._stopped.is_set():
                self.on_all(call_of(Rank.close))

    @contextmanager
    def serving(self, processes: int) -> Iterator[Engine | DistributedEngine]:
        """The opened engines as one. `processes` counts all that serve beside each other."""
        with self._explaining(), sharing_the_cores(processes):
            for follower in self._followers:
                follower.send(call_of(FollowingRank.serve, processes))
            try:
                yield (
                    DistributedEngine(self.own.engine, self._followers)
                    if self._followers
                    else self.own.engine
                )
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
            faults = (
                [error, *self._reported_faults()] if isinstance(error, PeerLost | WorkerFault) else [error]
            )
            self.close()
            raise next((f for f in faults if PeerLost.WORDS not in str(f)), error) from None

    def _reported_faults(self) -> Iterator[WorkerFault]:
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
