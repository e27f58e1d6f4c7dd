"""One measurement of a server that is ready."""

import gc
import resource
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from servetune.runtime.base.notices import Notice
from servetune.tuner.backends.servers.clients import Clients
from servetune.tuner.backends.servers.counting import (
    count_in_blocks,
    difference,
    settled_counters,
    with_tallies,
)
from servetune.tuner.backends.servers.endpoint import ServerFault
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.workloads import Conversation, arrival_times, warm_up_of
from servetune.tuner.trials.measurement import DraftCounts, Environment, Measurement, RequestRecord
from servetune.tuner.trials.trial import Progress

_BUSY_CLIENT = 0.9  # of one core


async def measure_server(
    clients: Clients, conversations: Sequence[Conversation], environment: Environment, progress: Progress
) -> Measurement:
    config, notes = clients.config, list[Notice]()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each request in flight holds a socket
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    await clients.run(warm_up_of(conversations, config.workload.warm_up))
    before = await settled_counters(clients.endpoint)
    arrivals = arrival_times(config.workload, config.seed)
    gc.freeze()  # a full collection over MLflow's modules would show as a slow token
    try:
        wall, busy = time.perf_counter(), time.thread_time()
        records = await clients.run(conversations, arrivals, progress)
        wall, busy = time.perf_counter() - wall, time.thread_time() - busy
    finally:
        gc.unfreeze()
    if busy > _BUSY_CLIENT * wall:
        notes.append("The client kept its core busy, so the server may be faster than these figures.")
    if failures := Counter(record.failure for record in records if record.failure):
        reason = failures.most_common(1)[0][0]
        if failures.total() == len(records):
            raise ServerFault(f"every request failed: {reason}")
        notes.append(f"{failures.total()} of {len(records)} requests failed, most often since {reason}.")
    if any(record.tally for record in records):
        # A request of one token has no round, and some engines then send no counts.
        records = [r if r.tally or r.failure else replace(r, tally=DraftCounts(0, 0, 0)) for r in records]
    else:
        records = await _counted(clients, conversations, records, before, notes)
    length = _draft_length_shown(records, config) if config.backend.url else config.draft.tokens
    return Measurement(
        length,
        tuple(records),
        None,
        None,
        None,
        environment,
        {},
        config.processes,
        config.goodput,
        tuple(notes),
    )


def _draft_length_shown(records: Sequence[RequestRecord], config: Config) -> int:
    """A request near its end may get fewer drafts, so the mean is rounded."""
    tallies = [record.tally for record in records if record.tally]
    rounds = sum(tally.rounds for tally in tallies)
    if not rounds:
        return 0
    return round(sum(tally.drafted for tally in tallies) / rounds) or config.draft.length


async def _counted(
    clients: Clients,
    conversations: Sequence[Conversation],
    records: list[RequestRecord],
    before: DraftCounts | None,
    notes: list[Notice],
) -> list[RequestRecord]:
    config, after = clients.config, await settled_counters(clients.endpoint)
    if not any(totals and totals.rounds for totals in (before, after)):
        if config.draft.tokens:
            notes.append("The server's counters show no drafts, so acceptance is not measured.")
        return records
    blocks = min(config.backend.blocks, len(conversations))
    if blocks > 1:
        tallies = await count_in_blocks(clients, conversations, blocks)
        notes.append(
            "The server counts no drafts by request, so acceptance is from a second, untimed pass "
            f"in {blocks} blocks."
        )
    else:
        whole = difference(before, after, records)
        tallies = {0: whole} if whole else {}
    if lost := blocks - len(tallies):
        notes.append(
            f"Acceptance leaves out {lost} of {blocks} blocks: the server's counters were reset, counted "
            "other clients' requests, or a request failed."
        )
    return with_tallies(records, tallies)
