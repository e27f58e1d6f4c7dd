"""A process that serves a share of a workload's clients. All take their next conversation from one queue."""

import asyncio
import fcntl
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from servetune.tuner.backends.servers.client_load import ClientLoad, watched
from servetune.tuner.backends.servers.clients import Clients, Exchange, Schedule
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.endpoint import ServerFault, connected
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.traffic.conversation import Conversation


@dataclass(frozen=True)
class Share:
    url: str
    key: str | None
    model: str
    config: Config
    conversations: Sequence[Conversation]  # all of them
    queue: Path  # its size counts those that have been taken
    misses: Path  # and this one's those that have missed their limits


class ClientProcess:
    _share: Share

    def prepare(self, share: Share) -> None:
        self._share = share
        allow_all_sockets()

    def run(self, schedule: Schedule) -> tuple[list[Exchange], ClientLoad] | ServerFault:
        try:
            return asyncio.run(self._run(self._share, schedule))
        except ServerFault as fault:
            return fault

    async def _run(self, share: Share, schedule: Schedule) -> tuple[list[Exchange], ClientLoad]:
        with _counter(share.queue) as take, _counter(share.misses) as count_a_miss:
            async with connected(share.url, DIALECTS[share.config.backend.name], key=share.key) as endpoint:
                clients = Clients(endpoint, share.model, share.config, _no_tokenizer)
                async with watched() as load:
                    exchanges = await clients.run_share(
                        share.conversations, schedule, take, count_a_miss=count_a_miss
                    )
        return exchanges, load


@contextmanager
def _counter(path: Path) -> Iterator[Callable[[], int]]:
    """One that several processes share. Each call gives the number of those before it."""
    with path.open("ab", buffering=0) as file:

        def count() -> int:
            fcntl.flock(file, fcntl.LOCK_EX)
            earlier = os.fstat(file.fileno()).st_size
            file.write(b".")
            fcntl.flock(file, fcntl.LOCK_UN)
            return earlier

        yield count


def allow_all_sockets() -> None:
    """Each request in flight holds one."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _no_tokenizer(text: str) -> list[int]:
    if text:
        raise ServerFault("the server sent no token ids for a later turn. Use backend.client_processes=1")
    return []


if __name__ == "__main__":
    # Under its own name, so that the tuner can unpickle what it sends.
    from servetune.tuner.backends.servers import client_process

    answer_calls(lambda *_: [client_process.ClientProcess()])
