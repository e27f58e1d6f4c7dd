"""What `tune` varies on each engine unless it is told otherwise. The values follow the baseline's run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from servetune.tuner.backends.servers.launch import version_to_start
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import Deployment, release
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.search.serving.knobs import KNOBS, Knob
from servetune.tuner.search.serving.speculation import DRAFT, SCHEDULE
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.settings import Settings
from servetune.vllm_plugin.limits import DRAFT_LENGTH, LONG_PREFILL, SEQUENCES, TOKENS
from servetune.vllm_plugin.names import GEMM_VARIABLE

Values = Callable[[Config, Measurement], Iterable[Any]]

GEMM_KNOB, BUDGET_KNOB, THRESHOLD_KNOB = "gemm_kernel", "prefill_chunk", "long_prefill"
_TOKEN_BUDGETS = (2048, 1024, 4096, 512, 8192, 16384)  # the likeliest first
_MIXED_GRAPH_TOKENS = (*range(64, 513, 64), 640, 768, 1024, 1280, 1536, 2048)
_VLLM_GRAPH_FLAGS = (
    "enforce-eager",
    "compilation-config",
    "cudagraph-capture",
    "optimization-level",
    "-cc",
    "-O",
)
_VLLM_COUNTS_REQUESTS = (0, 34, 0)


def busiest(baseline: Measurement) -> int:
    """The most requests that were in flight at once."""
    events = sorted(event for r in baseline.requests for event in ((r.sent_s, 1), (r.finished_s, -1)))
    return max(accumulate(change for _, change in events))


def _as_started(baseline: Measurement, flag: str) -> int | None:
    limits = baseline.live_limits
    return limits.started.get(flag) if limits else None


def _batch_limits(config: Config, baseline: Measurement) -> Iterable[int]:
    """A limit matters only if it holds requests back."""
    most, limit = busiest(baseline), _as_started(baseline, SEQUENCES)
    if limit and limit < most:
        return [min(2 * limit, most), max(limit // 2, 1)]
    return [max(3 * most // 4, 1), max(most // 2, 1)] if most > 1 else []


def _token_budgets(config: Config, baseline: Measurement) -> Iterable[int]:
    """Budgets that hold every prompt at once all run alike."""
    lengths = sorted(len(request.prompt_token_ids) for request in baseline.requests)
    in_flight, limit = sum(lengths[-busiest(baseline) :]), _as_started(baseline, TOKENS)
    return [
        tokens for tokens in _TOKEN_BUDGETS if tokens != limit and min(tokens, limit or tokens) < in_flight
    ]


def _long_prefill_thresholds(config: Config, baseline: Measurement) -> Iterable[int]:
    longest = max(len(request.prompt_token_ids) for request in baseline.requests)
    return [tokens for tokens in (1024, 512, 2048) if tokens < longest]


def has_an_idle_threshold(settings: Settings) -> bool:
    """vLLM cuts a prompt at the token budget anyway, so a threshold that is no lower changes nothing."""
    changed = {knob.name for knob, value in settings.items() if value and not knob.is_default(value)}
    return THRESHOLD_KNOB in changed and settings[THRESHOLD_KNOB] >= (settings[BUDGET_KNOB] or math.inf)


def _draft_lengths(flag: str) -> Values:
    """A reference speaks for its own draft length only."""

    def values(config: Config, baseline: Measurement) -> Iterable[int]:
        is_free = config.value_of(f"backend.args.{flag}") and not config.gates.reference
        return config.search.draft_lengths if is_free else ()

    return values


def _schedules(length: int, baseline: Measurement) -> list[list[list[int]]]:
    """An engine tells no step's cost. So these draft less, or nothing, in the upper half of the load."""
    most = busiest(baseline)
    return [[[most // 2, length], [most, fewer]] for fewer in (1, 0) if fewer < length and most > 1]


def _our_schedules(config: Config, baseline: Measurement) -> Iterable[Any]:
    if config.gates.reference or config.draft.schedule or not config.search.draft_lengths:
        return ()
    exporter, version = EXPORTERS[config.backend.name], version_to_start(config)
    return [
        schedule
        for schedule in _schedules(config.draft.tokens, baseline)
        for scheduled in [config.changed({"draft.schedule": schedule})]
        if not exporter.why_no_schedule(Deployment(scheduled, None, "none"), version)
    ]


def _vllm_schedules(config: Config, baseline: Measurement) -> Iterable[Any]:
    is_free = any(_draft_lengths(DRAFT_LENGTH)(config, baseline)) and not config.backend.schedules_drafts
    schedules = _schedules(baseline.draft_length, baseline) if is_free else []
    return [[[1, last, first], [last + 1, most, later]] for (last, first), (most, later) in schedules]


def _decode_sizes(baseline: Measurement) -> list[int]:
    """Twice as dense as the engines' lists, up to the batches that the workload reaches."""
    most = min(busiest(baseline), 512)
    step = 4 if most <= 128 else 8
    return [1, 2, *range(4, min(most, 64), 4), *range(64, most, step), *([most] if most > 2 else [])]


def _vllm_graphs(config: Config, baseline: Measurement) -> Iterable[Any]:
    """Its own list ends at 512 tokens, so a larger mixed step runs without a graph."""
    given = " ".join([*config.backend.args, config.backend.flags or ""]).replace("_", "-")
    if config.device != "cuda" or any(flag in given for flag in _VLLM_GRAPH_FLAGS):
        return ()
    decode, mixed = _decode_sizes(baseline), list(_MIXED_GRAPH_TOKENS)
    if release(version_to_start(config)) >= _VLLM_COUNTS_REQUESTS:
        return [
            {"decode_cudagraph_capture_request_sizes": decode, "prefill_cudagraph_capture_token_sizes": mixed}
        ]
    width = 1 + baseline.draft_length
    return [{"cudagraph_capture_sizes": sorted({size * width for size in decode} | set(mixed))}]


def _on_a_gpu(values: Callable[[Measurement], Any]) -> Values:
    return lambda config, baseline: [values(baseline)] if config.device == "cuda" else []


def _our_gemm(config: Config, baseline: Measurement) -> Iterable[int]:
    limits = baseline.live_limits
    return [1] if limits and limits.gemms and not config.backend.uses_our_gemm else []


def _flag(name: str, flag: str, values: Values) -> Knob:
    def key(config: Config) -> str:
        """In the user's own spelling."""
        head, dot, rest = flag.partition(".")
        own = next((given for given in config.backend.args if given.replace("_", "-") == head), head)
        return f"backend.args.{own}{dot}{rest}"

    return Knob(name, key, values, "restart", flag.rpartition(".")[2])


def _graph_lists(config: Config, baseline: Measurement) -> Iterable[list[int]]:
    """Of our config. It keeps search.max_graphs and search.banned_sizes."""
    search, most = config.search, min(busiest(baseline), config.engine.max_batch)
    if config.device != "cuda" and not search.banned_sizes:
        return ()
    allowed = [
        size for size in range(1, most + len(search.banned_sizes) + 1) if size not in search.banned_sizes
    ]
    spread = (most * (n + 1) / search.max_graphs for n in range(search.max_graphs))
    return [sorted({next(size for size in allowed if size >= wanted) for wanted in spread})]


_CLIENTS = next(knob for knob in KNOBS if knob.is_load)
_DRAFT = next(replace(knob, cost="restart") for knob in KNOBS if knob.name == DRAFT)
_OUR_GEMM = Knob(GEMM_KNOB, f"backend.env.{GEMM_VARIABLE}", _our_gemm, "restart", GEMM_VARIABLE)
# The names of the first three are those that a result has for our own runtime's knobs.
_OF_THE_STOCK_ENGINE = {
    "vllm": [
        _flag(BUDGET_KNOB, TOKENS, _token_budgets),
        _flag("max_batch", SEQUENCES, _batch_limits),
        _flag("draft_length", DRAFT_LENGTH, _draft_lengths(DRAFT_LENGTH)),
        _flag(SCHEDULE, "speculative-config.num_speculative_tokens_per_batch_size", _vllm_schedules),
        _flag("graph_sizes", "compilation-config", _vllm_graphs),
    ],
    "sglang": [
        _flag(BUDGET_KNOB, "chunked-prefill-size", _token_budgets),
        _flag("max_batch", "max-running-requests", _batch_limits),
        _flag("draft_length", "speculative-num-steps", _draft_lengths("speculative-num-steps")),
        _flag("graph_sizes", "cuda-graph-bs-decode", _on_a_gpu(_decode_sizes)),
        _flag(
            "mixed_graph_sizes",
            "cuda-graph-bs-prefill",
            _on_a_gpu(lambda _: list(_MIXED_GRAPH_TOKENS)),
        ),
    ],
    "trtllm": [
        _flag(BUDGET_KNOB, "max_num_tokens", _token_budgets),
        _flag("max_batch", "max_batch_size", _batch_limits),
        _flag(
            "draft_length",
            "speculative_config.max_draft_len",
            _draft_lengths("speculative_config.max_draft_len"),
        ),
        _flag(
            "graph_sizes",
            "cuda_graph_config",
            _on_a_gpu(lambda run: {"batch_sizes": _decode_sizes(run), "enable_padding": True}),
        ),
    ],
}
_OF_OUR_CONFIG = [
    *(
        replace(knob, cost="restart", values=_our_schedules if knob.name == SCHEDULE else knob.values)
        for knob in KNOBS
        if not knob.is_load
    ),
    Knob("graph_sizes", "graphs.batch_sizes", _graph_lists, "restart", "graph sizes"),
    Knob(
        "padding",
        "graphs.padding",
        lambda config, _: config.search.paddings if config.device == "cuda" else (),
        "restart",
        "padding",
    ),
]
_UNDER_EITHER_BASE = {"vllm": [_flag(THRESHOLD_KNOB, LONG_PREFILL, _long_prefill_thresholds), _OUR_GEMM]}


def engine_knobs(config: Config) -> list[Knob]:
    engine = config.backend.name
    of_stock = [*_OF_THE_STOCK_ENGINE.get(engine, []), _DRAFT]
    of_its_base = of_stock if config.backend.base == "stock" else _OF_OUR_CONFIG
    return [*of_its_base[:1], *_UNDER_EITHER_BASE.get(engine, []), *of_its_base[1:], _CLIENTS]
