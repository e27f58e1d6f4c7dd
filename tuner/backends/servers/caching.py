"""A server's prefix cache: how a run starts with a cold one, and what share of the prompts it served."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.backends.servers.audit import cached_though_off
from servetune.tuner.backends.servers.dialects import CacheCounts, Dialect
from servetune.tuner.backends.servers.endpoint import Endpoint
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.workloads import warm_up_of
from servetune.tuner.trials.measurement import RequestRecord

# A server may add a start token, or look a prompt up again. Further off, it counted other requests.
_LEAST_COUNTED, _MOST_COUNTED = 0.9, 1.1
_STRAY = 0.01  # a hit rate that may come from preempted requests, which find their own tokens


def fresh_salt(config: Config) -> str | None:
    """For one pass over the workload. With None, each request gets its own, as if there were no cache."""
    return secrets.token_hex(8) if config.kv.prefix_cache else None


def warm_up_for(conversations: Sequence[Conversation], count: int, dialect: Dialect) -> list[Conversation]:
    """Without a salt, its prompts go backwards, so that a prefix cache learns none of the timed ones."""
    warm_up = warm_up_of(conversations, count)
    for each in [] if dialect.takes_cache_salt else warm_up:
        each.opening.prompt = each.opening.prompt[::-1]
    return warm_up


def unsalted_note(config: Config, dialect: Dialect) -> list[str]:
    if dialect.takes_cache_salt or config.kv.prefix_cache:
        return []
    return [
        f"backend={config.backend.name} sends no cache salt. If the server caches prefixes, prompts that it "
        f"has seen skip their prefill, and it need not say so. Start it with {dialect.cache_switch}."
    ]


async def make_cold(endpoint: Endpoint, config: Config) -> list[RunWarning]:
    """A salt needs nothing more, and nor does a server that was started for this trial."""
    dialect = endpoint.dialect
    if not config.kv.prefix_cache or dialect.takes_cache_salt or not config.backend.url:
        return []
    cause = "has no known way to empty its cache"
    if dialect.cache_reset_path:
        status, _ = await endpoint.post(dialect.cache_reset_path, {}, {})
        if status == 200:
            return []
        cause = f"answered POST {dialect.cache_reset_path} with HTTP {status}"
    return [
        _warm_cache(
            f"backend={config.backend.name} sends no cache salt, and the server {cause}",
            "Restart the server before each run, or name an engine that takes a salt, such as backend=vllm.",
        )
    ]


def with_cached_tokens(records: Sequence[RequestRecord], are_of_a_handoff: bool) -> list[RequestRecord]:
    """Some engines leave a count of 0 out of a request's usage."""
    tells = not are_of_a_handoff and any(record.cached_tokens is not None for record in records)
    return [replace(r, cached_tokens=(r.cached_tokens or 0) if tells else None) for r in records]


def counted_hit_rate(
    before: CacheCounts | None, after: CacheCounts | None, records: Sequence[RequestRecord]
) -> float | None:
    """None if the server has no such counters, or they are not of these requests alone."""
    if not after:
        return None
    before = before or CacheCounts(0, 0)
    cached, asked = after.cached - before.cached, after.asked - before.asked
    sent = [len(record.prompt_token_ids) for record in records if not record.failure]
    if not after.asked:  # an engine whose cache is off looks nothing up
        return 0.0
    is_ours = _LEAST_COUNTED * sum(sent) <= asked <= _MOST_COUNTED * sum(sent) + len(sent)
    return cached / asked if is_ours and asked and 0 <= cached <= asked else None


def cache_warnings(
    config: Config, records: Sequence[RequestRecord], counted: float | None, server: str
) -> list[Notice]:
    """`counted` is the hit rate by the server's counters. The audit reads each request's own count."""
    if not config.kv.prefix_cache:
        return [cached_though_off(f"{counted:.0%} of the", server)] if counted and counted > _STRAY else []
    told = [r.cached_tokens for r in records if r.cached_tokens is not None and not r.failure]
    if told and all(told):
        cause = f"Every request found tokens in the prefix cache of {server}, so it did not start cold"
        return [_warm_cache(cause, "Check that the server and any proxy heed cache_salt.")]
    if told or counted is not None:
        return []
    text = (
        f"prefix_hit_rate is not measured, since {server} reports no cached tokens by request, and has no "
        "counters of these requests alone. vLLM reports them with --enable-prompt-tokens-details, and SGLang "
        "with --enable-cache-report. Across their disaggregated roles the counts are not those of a cache."
    )
    return [RunWarning("no_hit_rate", text)]


def _warm_cache(cause: str, advice: str) -> RunWarning:
    effect = "Prompts of earlier runs may skip their prefill, so TTFT and throughput may be too good."
    return RunWarning("warm_cache", f"{cause}. {effect} {advice}")
