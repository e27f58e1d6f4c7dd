"""Acceptance from a server's totals, which say what a set of requests accepted only if it ran alone."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

from servetune.tuner.backends.servers.caching import fresh_salt
from servetune.tuner.backends.servers.clients import Clients, Schedule
from servetune.tuner.backends.servers.dialects import Counters
from servetune.tuner.backends.servers.endpoint import Endpoint
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.trials.measurement import DraftCounts, RequestRecord

_SETTLE_S, _SETTLE_POLLS = 0.05, 40
# Some steps carry no drafts, as after a preemption. Far fewer tokens than were served mean a reset.
_LEAST_COUNTED = 0.8
_ATTEMPTS = 2


async def settled_counters(endpoint: Endpoint) -> Counters:
    """An engine may count a step a little after it has sent that step's tokens."""
    latest = await endpoint.counters()
    for _ in range(_SETTLE_POLLS if any(latest) else 0):
        await asyncio.sleep(_SETTLE_S)
        before, latest = latest, await endpoint.counters()
        if latest == before:
            break
    return latest


def difference(
    before: DraftCounts | None, after: DraftCounts | None, records: Sequence[RequestRecord]
) -> DraftCounts | None:
    """None if the counters were reset, or also counted other requests, or a request failed."""
    if not after or any(record.failure for record in records):
        return None
    before = before or DraftCounts(0, 0, 0)
    rounds, accepted, drafted = (
        getattr(after, n) - getattr(before, n) for n in ("rounds", "accepted", "drafted")
    )
    by_position = tuple(a - b for a, b in zip_longest(after.by_position, before.by_position, fillvalue=0))
    if min(rounds, accepted, drafted, *by_position) < 0:
        return None
    # A request's first token needs no round. Its last round may overshoot, and one more may be under way.
    served = sum(max(record.output_length - 1, 0) for record in records)
    spare = 2 * len(records) * (1 + (drafted / rounds if rounds else 0))
    if not _LEAST_COUNTED * served <= rounds + accepted <= served + spare:
        return None
    return DraftCounts(
        rounds, accepted, drafted, by_position, len({record.conversation for record in records})
    )


async def count_in_blocks(
    clients: Clients, conversations: Sequence[Conversation], blocks: int
) -> dict[int, DraftCounts]:
    """By each block's first conversation. The server drains between blocks, so this pass is not timed."""
    edges = sorted({len(conversations) * index // blocks for index in range(blocks + 1)})
    tallies, before = {}, (await settled_counters(clients.endpoint)).drafts
    schedule = Schedule(clients.config.workload.concurrency, salt=fresh_salt(clients.config))
    for first, end in pairwise(edges):
        for _ in range(_ATTEMPTS):
            exchanges = await clients.run(conversations[first:end], replace(schedule, first_number=first))
            records = [exchange.record for exchange in exchanges]
            after = (await settled_counters(clients.endpoint)).drafts
            tally, before = difference(before, after, records), after
            if tally:
                tallies[first] = tally
                break
    return tallies


def with_tallies(records: Sequence[RequestRecord], tallies: dict[int, DraftCounts]) -> list[RequestRecord]:
    """Each goes on its block's first request."""
    left = dict(tallies)
    return [replace(record, tally=left.pop(record.conversation, None)) for record in records]
