"""What /metrics shows. Each name is vLLM's, under another prefix, unless it counts pages or replies."""

from collections import Counter as Tally
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from servetune.runtime.scheduling.load import Load

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6, 8)]
_FINISH_REASONS = ("stop", "length", "abort", "error")


class Metrics:
    def __init__(self, model_name: str, draft_length: int) -> None:
        self._registry, self._model_name = CollectorRegistry(), model_name
        self._load = Load()
        for name, meaning, read in (
            ("num_requests_running", "Sequences in the batch.", lambda: self._load.running),
            ("num_requests_waiting", "Sequences that wait for a place in it.", lambda: self._load.waiting),
            ("kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", self._usage),
            ("kv_pages", "KV pages in the pool.", lambda: self._load.pages),
            ("kv_pages_used", "KV pages that running sequences hold.", lambda: self._load.used_pages),
            (
                "kv_pages_cached",
                "KV pages that only the prefix cache holds.",
                lambda: self._load.cached_pages,
            ),
        ):
            self._new(Gauge, name, meaning).set_function(read)
        self._preemptions = self._new(Counter, "num_preemptions", "Sequences that gave their pages up.")
        self._prompt_tokens = self._new(Counter, "prompt_tokens", "Prompt tokens.")
        self._output_tokens = self._new(Counter, "generation_tokens", "Output tokens.")
        self._queries = self._new(Counter, "prefix_cache_queries", "Prompt tokens, cached or not.")
        self._hits = self._new(Counter, "prefix_cache_hits", "Prompt tokens that the prefix cache served.")
        self._to_first_token = self._timer("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = self._timer("inter_token_latency", "Between a sequence's steps.")
        self._per_token = self._timer("request_time_per_output_token", "A sequence's mean, after the first.")
        self._latency = self._timer("e2e_request_latency", "From arrival to the last token.")
        ended = self._family(Counter, "request_success", "Sequences that have ended.", "finished_reason")
        self._ended = {reason: ended.labels(model_name, reason) for reason in _FINISH_REASONS}
        self._errors = self._family(Counter, "http_errors", "Requests that got an error.", "status")
        if draft_length:
            self._rounds = self._new(Counter, "spec_decode_num_drafts", "Rounds of verification.")
            self._drafted = self._new(Counter, "spec_decode_num_draft_tokens", "Drafts verified.")
            self._accepted = self._new(Counter, "spec_decode_num_accepted_tokens", "Drafts accepted.")
            name = "spec_decode_num_accepted_tokens_per_pos"
            by_position = self._family(Counter, name, "Drafts accepted, by position.", "position")
            self._by_position = [by_position.labels(model_name, index) for index in range(draft_length)]

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def count_prompt(self, tokens: int, cached_tokens: int, waited_s: float) -> None:
        self._prompt_tokens.inc(tokens)
        self._queries.inc(tokens)
        self._hits.inc(cached_tokens)
        self._to_first_token.observe(waited_s)

    def count_step(self, load: Load, tokens: int, rounds: Sequence[tuple[int, int]]) -> None:
        """A round is its accepted drafts, and those that it verified."""
        self._preemptions.inc(max(load.preemptions - self._load.preemptions, 0))
        self._load = load
        self._output_tokens.inc(tokens)
        if rounds:
            accepted, drafted = zip(*rounds, strict=True)
            self._rounds.inc(len(rounds))
            self._drafted.inc(sum(drafted))
            self._accepted.inc(sum(accepted))
            for drafts, count in Tally(accepted).items():
                for position in self._by_position[:drafts]:
                    position.inc(count)

    def count_end(self, reason: str) -> None:
        self._ended[reason].inc()

    def time_answer(self, latency_s: float, decoding_s: float, tokens: int) -> None:
        self._latency.observe(latency_s)
        if tokens > 1:
            self._per_token.observe(decoding_s / (tokens - 1))

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model_name, status).inc()

    def _usage(self) -> float:
        return self._load.used_pages / max(self._load.pages, 1)

    def _timer(self, name: str, meaning: str) -> Histogram:
        return self._new(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)

    def _new(self, kind: Any, name: str, meaning: str, **options: Any) -> Any:
        return self._family(kind, name, meaning, **options).labels(self._model_name)

    def _family(self, kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
        return kind(f"servetune:{name}", meaning, ("model_name", *labels), registry=self._registry, **options)
