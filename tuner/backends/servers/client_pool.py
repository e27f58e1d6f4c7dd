"""A workload's clients, spread over as many processes as it takes to keep up with the server."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from servetune.tuner.backends.servers.client_load import ClientLoad, watched
from servetune.tuner.backends.servers.client_process import ClientProcess, Share, allow_all_sockets
from servetune.tuner.backends.servers.clients import Clients, Exchange, Schedule
from servetune.tuner.backends.servers.endpoint import ServerFault
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.worker import Worker
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.trials.trial import Progress

_CLIENTS_PER_PROCESS, _MOST_PROCESSES = 16, 8
_HEAD_START_S = 0.05  # for every process to get its word
_POLL_S = 0.05


class ClientPool:
    """Its processes last from trial to trial."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    async def run(
        self, clients: Clients, conversations: Sequence[Conversation], schedule: Schedule, progress: Progress
    ) -> tuple[list[Exchange], list[ClientLoad]]:
        """The exchanges are in the workload's order."""
        count = _process_count(clients, conversations, schedule)
        if count == 1:
            allow_all_sockets()
            async with watched() as load:
                return await clients.run(conversations, schedule, progress), [load]
        try:
            return await self._in_processes(count, clients, conversations, schedule, progress)
        except BaseException:
            self.close()  # the others would go on sending
            raise

    async def _in_processes(
        self,
        count: int,
        clients: Clients,
        conversations: Sequence[Conversation],
        schedule: Schedule,
        progress: Progress,
    ) -> tuple[list[Exchange], list[ClientLoad]]:
        config, endpoint = clients.config, clients.endpoint
        while len(self._workers) < count:
            self._workers.append(Worker(config.kernel_cache, ClientProcess.__module__, "client"))
        workers, exchanges, loads = self._workers[:count], list[Exchange](), list[ClientLoad]()
        for worker in workers:
            worker.start()
        with (
            NamedTemporaryFile(prefix="servetune-queue-") as queue,
            NamedTemporaryFile(prefix="servetune-misses-") as misses,
        ):
            counters = Path(queue.name), Path(misses.name)
            share = Share(endpoint.url, endpoint.key, clients.model, config, conversations, *counters)
            for worker in workers:
                worker.call(call_of(ClientProcess.prepare, share))
            start = time.perf_counter() + _HEAD_START_S  # on Linux, one clock for all processes
            for number, worker in enumerate(workers):
                slots = len(range(number, schedule.clients, count))
                worker.send(call_of(ClientProcess.run, replace(schedule, start=start, clients=slots)))
            while workers:
                await asyncio.sleep(_POLL_S)
                progress(min(share.queue.stat().st_size / len(conversations), 1))
                for worker in [worker for worker in workers if worker.poll()]:
                    _, outcome = worker.recv()
                    if isinstance(outcome, ServerFault):
                        raise outcome
                    exchanges += outcome[0]
                    loads.append(outcome[1])
                    workers.remove(worker)
        return sorted(exchanges, key=lambda exchange: exchange.record.conversation), loads


def _process_count(clients: Clients, conversations: Sequence[Conversation], schedule: Schedule) -> int:
    """Half the cores are left to a server on this machine."""
    config = clients.config
    at_once = min(schedule.clients, len(conversations))
    if config.backend.client_processes:
        return min(config.backend.client_processes, at_once)
    sends_ids = "return_token_ids" in clients.endpoint.dialect.extra_fields
    if not sends_ids and any(turn.parts for each in conversations for turn in each.turns):
        return 1  # a later turn then needs the tokenizer
    cores = len(os.sched_getaffinity(0)) // 2
    return max(min(math.ceil(at_once / _CLIENTS_PER_PROCESS), cores, _MOST_PROCESSES), 1)
