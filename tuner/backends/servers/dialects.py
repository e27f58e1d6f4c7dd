"""Where the engines' HTTP interfaces part from OpenAI's, and how each counts drafts and cached tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from prometheus_client.samples import Sample

from servetune.tuner.traffic.sampling import COMMON_SETTINGS
from servetune.tuner.trials.measurement import DraftCounts

Samples = Mapping[str, list[Sample]]  # by name


class CacheCounts(NamedTuple):
    """Prompt tokens, since the server started."""

    cached: int
    asked: int


class Counters(NamedTuple):
    drafts: DraftCounts | None = None
    cache: CacheCounts | None = None


@dataclass(frozen=True)
class Dialect:
    title: str
    ready_path: str = "/health"
    version_path: str | None = "/version"
    metrics_path: str | None = "/metrics"
    extra_fields: Mapping[str, Any] = field(default_factory=dict)
    takes_cache_salt: bool = False
    cache_reset_path: str | None = None  # for a server that takes no salt
    cache_counters: tuple[str, str] | None = None  # the names of its cached prompt tokens, and of all
    counts_handoff_as_cached: bool = False  # the KV that a context role delivered
    row_settings: frozenset[str] = COMMON_SETTINGS | {"min_tokens", "logit_bias"}  # that its requests take
    unsure_settings: frozenset[str] = frozenset()  # those of them that the server may not know
    # For a request with settings of its own, or the engine would take the rest from the model's files.
    neutral_sampling: Mapping[str, Any] = field(default_factory=dict)
    cache_switch: str = "its prefix cache off"  # what to set on a server that takes no salt
    loads_our_plugin: bool = False
    help_arguments: tuple[str, ...] = ("--help",)
    # They are known without asking the engine. A help text that lacks the first two is not the engine's.
    common_flags: tuple[str, ...] = ()
    takes_underscores: bool = False  # for the dashes in a flag
    of_request: Callable[[Mapping[str, Any]], DraftCounts | None] = lambda _: (
        None
    )  # from one chunk of a stream
    of_server: Callable[[Samples], DraftCounts | None] = lambda _: None  # since it started

    def counters(self, samples: Samples) -> Counters:
        """The counter of cached tokens may be missing until the first hit."""
        names = self.cache_counters
        cache = (
            CacheCounts(*(_total(samples, name) for name in names)) if names and names[1] in samples else None
        )
        return Counters(self.of_server(samples), cache)


def _from_histogram(histogram: list[int], steps: int, accepted: int, drafted: int) -> DraftCounts:
    """`histogram` holds the steps that accepted 0, 1, 2... drafts."""
    by_position = tuple(sum(histogram[position:]) for position in range(1, len(histogram)))
    return DraftCounts(int(steps), int(accepted), int(drafted), by_position)


def _total(samples: Samples, name: str) -> int:
    """Over all labels, such as the engines of a data-parallel server."""
    return round(sum(sample.value for sample in samples.get(name, ())))


def _by_label(samples: Samples, name: str, label: str) -> tuple[int, ...]:
    values = [(int(sample.labels[label]), sample.value) for sample in samples.get(name, ())]
    positions = range(max((position + 1 for position, _ in values), default=0))
    return tuple(round(sum(value for at, value in values if at == position)) for position in positions)


def _vllm_request(chunk: Mapping[str, Any]) -> DraftCounts | None:
    found = (chunk.get("metrics") or {}).get("speculative_decoding")
    keys = "acceptance_histogram", "num_spec_steps", "num_accepted_draft_tokens", "num_draft_tokens"
    return _from_histogram(*(found[key] for key in keys)) if found else None


def _vllm_server(samples: Samples, prefix: str = "vllm") -> DraftCounts | None:
    name = f"{prefix}:spec_decode_num_{{}}_total".format
    if name("drafts") not in samples:
        return None
    steps, accepted, drafted = (
        _total(samples, name(n)) for n in ("drafts", "accepted_tokens", "draft_tokens")
    )
    return DraftCounts(
        steps, accepted, drafted, _by_label(samples, name("accepted_tokens_per_pos"), "position")
    )


def _sglang_request(chunk: Mapping[str, Any]) -> DraftCounts | None:
    found = (chunk.get("sglext") or {}).get("spec_tokens_details")
    keys = (
        "spec_correct_drafts_histogram",
        "spec_verify_ct",
        "spec_num_correct_drafts",
        "spec_num_proposed_drafts",
    )
    return _from_histogram(*(found[key] for key in keys)) if found else None


def _sglang_server(samples: Samples) -> DraftCounts | None:
    """Its acceptance gauges cover the latest steps only. But each request's first token comes from its
    prefill, each step gives one token of its own, and all other tokens were drafts."""
    steps, tokens, requests = (
        _total(samples, f"sglang:{name}_total")
        for name in ("spec_verify_calls", "generation_tokens", "num_requests")
    )
    length = max((sample.value for sample in samples.get("sglang:spec_num_steps", ())), default=0)
    return DraftCounts(steps, tokens - requests - steps, steps * round(length)) if steps else None


def _trtllm_server(samples: Samples) -> DraftCounts | None:
    drafted, accepted = (
        _by_label(samples, f"trtllm_spec_decode_{name}_tokens_total", "token_position")
        for name in ("drafted", "accepted")
    )
    return DraftCounts(drafted[0], sum(accepted), sum(drafted), accepted) if drafted else None


_NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}

DIALECTS = {
    "openai": Dialect(
        "an OpenAI-compatible server",
        ready_path="/v1/models",
        version_path=None,
        metrics_path=None,
        unsure_settings=frozenset(("top_k", "min_p", "repetition_penalty", "stop_token_ids", "min_tokens")),
    ),
    "vllm": Dialect(
        "vLLM",
        extra_fields={"return_token_ids": True},
        takes_cache_salt=True,
        cache_counters=("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
        counts_handoff_as_cached=True,
        neutral_sampling=_NEUTRAL,
        loads_our_plugin=True,
        help_arguments=("--help=all",),
        common_flags=(
            *("tensor-parallel-size", "gpu-memory-utilization", "max-num-seqs"),
            *("max-num-batched-tokens", "long-prefill-token-threshold", "max-model-len"),
            *("kv-cache-dtype", "block-size", "quantization"),
            *("enforce-eager", "enable-prefix-caching", "enable-chunked-prefill"),
            *("compilation-config", "speculative-config", "async-scheduling"),
        ),
        takes_underscores=True,
        of_request=_vllm_request,
        of_server=_vllm_server,
    ),
    "servetune": Dialect(
        "servetune",
        extra_fields={"return_token_ids": True, **_NEUTRAL},
        takes_cache_salt=True,
        cache_counters=("servetune:prefix_cache_hits_total", "servetune:prefix_cache_queries_total"),
        row_settings=COMMON_SETTINGS,
        help_arguments=("serve", "--help"),
        of_request=_vllm_request,
        of_server=partial(_vllm_server, prefix="servetune"),
    ),
    "sglang": Dialect(
        "SGLang",
        version_path="/server_info",
        extra_fields={"return_token_ids": True, "return_spec_tokens_details": True},
        takes_cache_salt=True,
        cache_counters=("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
        neutral_sampling=_NEUTRAL,
        counts_handoff_as_cached=True,
        common_flags=(
            *("model-path", "mem-fraction-static", "max-running-requests"),
            *("chunked-prefill-size", "max-prefill-tokens", "schedule-conservativeness"),
            *("kv-cache-dtype", "quantization", "attention-backend"),
        ),
        of_request=_sglang_request,
        of_server=_sglang_server,
    ),
    # It answers an unknown field with an error.
    "trtllm": Dialect(
        "TensorRT-LLM",
        metrics_path="/prometheus/metrics",
        cache_reset_path="/reset_prefix_cache",
        cache_counters=("trtllm_prompt_cached_tokens_total", "trtllm_prompt_tokens_total"),
        cache_switch="`enable_block_reuse: false` in its kv_cache_config",
        help_arguments=("serve", "--help"),
        common_flags=(
            *("max_beam_width", "max_seq_len", "max_batch_size"),
            *("max_num_tokens", "tp_size", "kv_cache_free_gpu_memory_fraction"),
        ),
        of_server=_trtllm_server,
    ),
}
