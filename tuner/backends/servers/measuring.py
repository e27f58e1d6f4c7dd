"""One measurement of a server that is ready."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers import caching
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
from servetune.tuner.backends.servers.endpoint import ServerFault
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.offers import offered
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import (
    CLIENT_LAG,
    DraftCounts,
    Environment,
    Measurement,
    RequestRecord,
)
from servetune.tuner.trials.trial import Progress, Trial


async def measure_server(
    pool: ClientPool,
    clients: Clients,
    trial: Trial,
    workload: Sequence[Conversation],
    environment: Environment,
    progress: Progress,
    give_up_after_s: float,
) -> Measurement | Failure:
    config, dialect = clients.config, clients.endpoint.dialect
    at_once = trial.clients
    conversations, arrivals = offered(workload, config.workload, config.seed, trial.offer)
    warm_up = caching.warm_up_for(workload, config.workload.warm_up, dialect)
    await pool.run(clients, warm_up, Schedule(at_once, salt=caching.fresh_salt(config)), lambda _: None)
    notes: list[Notice] = [*await caching.make_cold(clients.endpoint, config)]
    before = await settled_counters(clients.endpoint)
    schedule = Schedule(
        at_once, arrivals, give_up_after_s, salt=caching.fresh_salt(config), most_misses=trial.most_misses
    )
    exchanges, loads = await pool.run(clients, conversations, schedule, progress)
    unsent = len(conversations) - len({exchange.record.conversation for exchange in exchanges})
    if unsent and not trial.is_only_timed:
        return Failure(f"{unsent} requests were still unsent after {give_up_after_s:.3g} s", pruned=True)
    records = [exchange.record for exchange in exchanges]
    if all(record.failure for record in records) and not any(e.was_turned_away for e in exchanges):
        raise ServerFault(f"every request failed: {records[0].failure}")
    timed = Measurement(
        0, tuple(records), None, None, None, environment, {}, config.replica_gpus, config.goodput
    )
    if trial.is_only_timed:
        return replace(timed, figures={CLIENT_LAG: 1e3 * max(load.lag_s for load in loads)})
    server = f"the server at {config.backend.url}" if config.backend.url else dialect.title
    gets_kv = dialect.counts_handoff_as_cached and config.arm.name == "disaggregated"
    notes += audit(exchanges, server, caches_by_design=gets_kv or config.kv.prefix_cache)
    notes += client_warnings(loads, median(record.first_token_s - record.sent_s for record in records))
    records = caching.with_cached_tokens(records, gets_kv)
    after = await settled_counters(clients.endpoint)
    needs_counters = not gets_kv and records[0].cached_tokens is None
    hit_rate = caching.counted_hit_rate(before.cache, after.cache, records) if needs_counters else None
    notes += caching.cache_warnings(config, records, hit_rate, server)
    if any(record.tally for record in records):
        # A request of one token has no round, and some engines then send no counts.
        records = [r if r.tally or r.failure else replace(r, tally=DraftCounts(0, 0, 0)) for r in records]
    else:
        records = await _counted(clients, conversations, records, before.drafts, after.drafts, notes)
    has_its_own = config.backend.url or config.backend.sets_speculation
    length = _draft_length_shown(records, config) if has_its_own else config.draft.tokens
    figures = {} if hit_rate is None else {"prefix_hit_rate": hit_rate}
    return replace(timed, draft_length=length, requests=tuple(records), figures=figures, notes=tuple(notes))


def _draft_length_shown(records: Sequence[RequestRecord], config: Config) -> int:
    """A request near its end may get fewer drafts, so the mean is rounded."""
    tallies = [record.tally for record in records if record.tally]
    rounds = sum(tally.rounds for tally in tallies)
    if not rounds:
        return 0
    mean = round(sum(tally.drafted for tally in tallies) / rounds)
    longest = max(len(tally.by_position) for tally in tallies)
    # Under a schedule the mean follows the load. A server's counts by position reach its longest length.
    return (longest if config.backend.schedules_drafts else 0) or mean or config.draft.length


async def _counted(
    clients: Clients,
    conversations: Sequence[Conversation],
    records: list[RequestRecord],
    before: DraftCounts | None,
    after: DraftCounts | None,
    notes: list[Notice],
) -> list[RequestRecord]:
    config = clients.config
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
