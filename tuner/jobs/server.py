"""A server's two processes: the engine's, and the front that speaks HTTP. This one only watches them."""

from dataclasses import dataclass
from select import select
from typing import Any

from servetune.runtime.base.notices import Notice
from servetune.tuner.base.console import say
from servetune.tuner.processes.worker import Worker, WorkerFault
from servetune.tuner.trials.failure import RunFailed

_LAST_WORDS_S = 1


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    engine: Worker
    front: Worker

    def until_ready(self) -> list[Notice]:
        """Raises BadInput if either refuses the config."""
        starting, notices = [self.engine, self.front], []
        while starting:
            for worker in select(starting, [], [])[0]:
                match worker.recv():
                    case "ready", told:
                        starting.remove(worker)
                        notices += told
        return notices

    def wait(self) -> None:
        """It ends only with an interrupt, or with a fault."""
        self._until_the_front_ends()
        raise RunFailed("the server stopped by itself")

    def drain(self) -> None:
        self.front.send("drain")
        say("Finishing the requests in flight. Another Ctrl-C drops them.")
        self._until_the_front_ends()

    def _until_the_front_ends(self) -> None:
        """It outlives a dead engine for long enough to tell its clients."""
        engine_fault = None
        while True:
            ready = select([worker for worker in (self.engine, self.front) if worker.running], [], [])[0]
            if self.front in ready:
                break
            engine_fault = self._engine_fault()
        lost: Any = self.front.recv()[1]
        if lost and self.engine.running and self.engine.poll(_LAST_WORDS_S):
            engine_fault = self._engine_fault()
        if lost:
            raise RunFailed(engine_fault or lost)

    def _engine_fault(self) -> str | None:
        try:
            self.engine.recv()
        except WorkerFault as fault:
            return str(fault)
        return None
