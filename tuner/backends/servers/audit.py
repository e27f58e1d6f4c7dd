"""What a server did, held against what it was asked: tokens read, made and cached, and when they came."""

from collections import Counter
from collections.abc import Iterator, Sequence

from servetune.runtime.base.notices import RunWarning
from servetune.tuner.backends.servers.clients import Exchange

_FEWEST_TO_TIME = 4  # tokens; fewer may well come in one chunk
_MOST_IN_A_FIRST_CHUNK = 16  # tokens; an engine's first step makes one, even with a draft
# No model takes this long over its first step, and then makes the next ones this fast.
_HELD_S, _BURST_S, _BURST_CHUNKS = 0.05, 0.002, 8


def audit(exchanges: Sequence[Exchange], server: str, caches_by_design: bool) -> Iterator[RunWarning]:
    """`server` names it in a sentence. With `caches_by_design`, cached tokens are no fault."""
    if failures := Counter(e.record.failure for e in exchanges if e.record.failure):
        yield RunWarning(
            "failed_requests",
            f"{failures.total()} of {len(exchanges)} requests failed on {server}, most often since "
            f"{failures.most_common(1)[0][0]}. The rates are lowered by that share.",
        )
    served = [exchange for exchange in exchanges if not exchange.record.failure]
    yield from _on_tokens(served, server)
    yield from _on_times(served, server)
    cached = sum(exchange.reply.cached_tokens or 0 for exchange in served)
    if cached and not caches_by_design:
        yield cached_though_off(f"{cached} of {sum(len(e.request.prompt) for e in served)}", server)


def cached_though_off(how_many: str, server: str) -> RunWarning:
    return RunWarning(
        "prefix_cached",
        f"{how_many} prompt tokens came from the prefix cache of {server}, so TTFT and throughput are too "
        "good. Turn that cache off, or name the engine with backend=vllm or backend=sglang, whose requests "
        "are salted. To measure with the cache, set kv.prefix_cache=true.",
    )


def _on_tokens(served: Sequence[Exchange], server: str) -> Iterator[RunWarning]:
    if short := list(filter(_is_short, served)):
        yield RunWarning(
            "short_output",
            f"{len(short)} of {len(served)} answers of {server} ended early, with "
            f"{sum(e.reply.tokens for e in short)} of the {sum(e.request.max_tokens for e in short)} tokens "
            "that were asked for. The figures are for less work than the workload. Check that the server "
            "heeds ignore_eos, and its limits on length.",
        )
    if misread := list(filter(_is_misread, served)):
        yield RunWarning(
            "prompt_changed",
            f"For {len(misread)} of {len(served)} requests, {server} read "
            f"{sum(e.reply.prompt_tokens or 0 for e in misread)} prompt tokens where "
            f"{sum(len(e.request.prompt) for e in misread)} were sent. The figures are for other prompts "
            "than the workload's. Check its context length, and whether it truncates or rewrites prompts.",
        )
    if miscounted := list(filter(_is_miscounted, served)):
        yield RunWarning(
            "wrong_usage",
            f"In {len(miscounted)} of {len(served)} answers, the usage that {server} reports disagrees with "
            "what was sent and streamed. Tokens are counted from the stream instead, and a chunk without "
            "token ids counts as one, so throughput may be too low. Check the server and any proxy.",
        )


def _on_times(served: Sequence[Exchange], server: str) -> Iterator[RunWarning]:
    timed = [exchange for exchange in served if exchange.reply.tokens >= _FEWEST_TO_TIME]
    # A pause of this process bunches a few streams too, so it takes most of them.
    if 2 * (bunched := sum(map(_came_in_a_bunch, timed))) > len(timed):
        yield RunWarning(
            "buffered_stream",
            f"In {bunched} of {len(served)} answers of {server}, the first token came together with many "
            "later ones, so TTFT is too high and TPOT too low. Turn off buffering in the server and in any "
            "proxy before it.",
        )
    replies = [exchange.reply for exchange in served]
    if hidden := sum(
        bool(reply.empty_at_first) and not reply.has_a_chunk_for_each_token for reply in replies
    ):
        yield RunWarning(
            "hidden_tokens",
            f"{hidden} of {len(served)} answers of {server} began with empty chunks, which may hold hidden "
            "tokens such as reasoning. TTFT counts to the first text, so it may be too high, and TPOT too "
            "low. Have the server stream all that it generates.",
        )
    if left_open := sum(reply.left_open for reply in replies):
        yield RunWarning(
            "stream_left_open",
            f"{left_open} of {len(served)} streams of {server} were whole, but neither sent [DONE] nor "
            "closed. Their clients waited for that, so throughput may be too low. Check any proxy.",
        )


def _is_short(exchange: Exchange) -> bool:
    """An answer may end at a stop token or a stop string, if the request has any."""
    request, reply = exchange.request, exchange.reply
    is_known = reply.token_ids or reply.tokens == reply.counted_tokens
    may_stop = (request.stop_tokens or exchange.has_stop_strings) and not reply.hit_a_limit
    return bool(is_known and not may_stop and reply.tokens < request.max_tokens)


def _is_misread(exchange: Exchange) -> bool:
    """A server may add a start token."""
    read = exchange.reply.prompt_tokens
    return bool(read and read - len(exchange.request.prompt) not in (0, 1))


def _is_miscounted(exchange: Exchange) -> bool:
    reply = exchange.reply
    return reply.prompt_tokens == 0 or reply.counted_tokens not in (None, reply.tokens)


def _came_in_a_bunch(exchange: Exchange) -> bool:
    reply, chunks = exchange.reply, exchange.reply.filled_chunks
    if not chunks:
        return False
    # Without ids, a chunk's share of the text stands for its share of the tokens.
    in_the_first = len(chunks[0].token_ids) or reply.tokens * len(chunks[0].text) / max(len(reply.text), 1)
    if reply.first_token_at == chunks[0].at and in_the_first >= min(reply.tokens, _MOST_IN_A_FIRST_CHUNK):
        return True
    burst = chunks[:_BURST_CHUNKS]
    was_held = reply.first_token_at - exchange.posted_at >= _HELD_S
    return was_held and len(burst) >= _FEWEST_TO_TIME and burst[-1].at - reply.first_token_at < _BURST_S
