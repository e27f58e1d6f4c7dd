"""One measurement of a server that is ready."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers.audit import audit
from servetune.tuner.backends.servers.client_load import client_warnings
from servetune.tuner.backends.servers.client_pool import ClientPool
from servetune.tuner.backends.servers.clients import Clients, Schedule
from servetune.tuner.backends.servers.counting import (
    count_in_blocks,
    difference,
    settled_counters,
    with_tallies,
)
from servetune.tuner.backends.servers.dialects import Dialect
from servetune.tuner.backends.servers.endpoint import ServerFault
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.workloads import Conversation, arrival_times, warm_up_of
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import DraftCounts, Environment, Measurement, RequestRecord
from servetune.tuner.trials.trial import Progress


async def measure_server(
    pool: ClientPool,
    clients: Clients,
    conversations: Sequence[Conversation],
    environment: Environment,
    progress: Progress,
    give_up_after_s: float,
) -> Measurement | Failure:
    config, dialect = clients.config, clients.endpoint.dialect
    at_once = config.workload.concurrency
    await pool.run(clients, _warm_up(conversations, config, dialect), Schedule(at_once), lambda _: None)
    before = await settled_counters(clients.endpoint)
    schedule = Schedule(at_once, arrival_times(config.workload, config.seed), give_up_after_s)
    exchanges, loads = await pool.run(clients, conversations, schedule, progress)
    if unsent := len(conversations) - len({exchange.record.conversation for exchange in exchanges}):
        return Failure(f"{unsent} requests were still unsent after {give_up_after_s:.3g} s", pruned=True)
    records = [exchange.record for exchange in exchanges]
    if all(record.failure for record in records) and not any(e.was_turned_away for e in exchanges):
        raise ServerFault(f"every request failed: {records[0].failure}")
    server = f"the server at {config.backend.url}" if config.backend.url else dialect.title
    # vLLM counts the KV that a context role delivered as cached.
    gets_kv = dialect.takes_cache_salt and config.arm.name == "disaggregated"
    notes: list[Notice] = [*audit(exchanges, server, caches_by_design=gets_kv)]
    notes += client_warnings(loads, median(record.first_token_s - record.sent_s for record in records))
    if any(record.tally for record in records):
        # A request of one token has no round, and some engines then send no counts.
        records = [r if r.tally or r.failure else replace(r, tally=DraftCounts(0, 0, 0)) for r in records]
    else:
        records = await _counted(clients, conversations, records, before, notes)
    has_its_own = config.backend.url or config.backend.sets_speculation
    length = _draft_length_shown(records, config) if has_its_own else config.draft.tokens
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


def _warm_up(conversations: Sequence[Conversation], config: Config, dialect: Dialect) -> list[Conversation]:
    """Without a salt, its prompts go backwards, so that a prefix cache learns none of the timed ones."""
    warm_up = warm_up_of(conversations, config.workload.warm_up)
    if dialect.takes_cache_salt:
        return warm_up
    return [replace(c, opening=replace(c.opening, prompt=c.opening.prompt[::-1])) for c in warm_up]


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
            text = (
                "The server's counters show no drafts, so acceptance is not measured, and it may not "
                "speculate at all. Check its log, and backend.metrics_url."
            )
            notes.append(RunWarning("no_drafts", text))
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
        text = (
            f"Acceptance leaves out {lost} of {blocks} blocks: the server's counters were reset, counted "
            "other clients' requests, or a request failed. Measure a server that has no other clients."
        )
        notes.append(RunWarning("uncounted_blocks", text))
    return with_tallies(records, tallies)
