"""The knobs that `tune` turns, beside the graph list. A new one is a line in KNOBS."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_args

from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.space import leaves_of
from servetune.tuner.search.serving.prefill_sizes import extended_sizes, prefill_steps
from servetune.tuner.search.serving.shared_prefixes import reusable_share
from servetune.tuner.search.serving.speculation import (
    DRAFT,
    LENGTH,
    SCHEDULE,
    draft_lengths,
    other_drafts,
    without_idle_lengths,
)
from servetune.tuner.traffic.settings import MAX_REQUESTS
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.settings import Cost, Settings, StudyKnob, frozen

# Of the prompts' tokens. A chat template's own preamble is less, and is not worth a trial.
_WORTH_A_CACHE = 0.25


@dataclass(frozen=True)
class Knob:
    name: str  # in results, and in Optuna
    key: str | Callable[[Config], str]
    values: Callable[[Config, Measurement], Iterable[Any]]  # worth trying, given the default config's run
    cost: Cost
    title: str  # in reports
    # In a trial's name, with {} for the value. By default it is the title and the value.
    label: str | Callable[[Config], str] | None = None
    priority: int = 0  # among knobs of one cost, the higher is varied first
    is_load: bool = False  # it changes the traffic, so only a Pareto front spans its values
    read: Callable[[Config], Any] | None = None  # if its value is not simply its key's
    is_given: bool = False  # its values are from search.space
    is_a_range: bool = False
    only_if_auto: bool = False  # a value that the user has set is kept
    is_quiet: bool = False  # a trial's name leaves out its default

    def in_study(self, config: Config) -> StudyKnob:
        key = self.key if isinstance(self.key, str) else self.key(config)
        default = self.read(config) if self.read else config.value_of(key)
        label = self.label(config) if callable(self.label) else self.label or f"{self.title} {{}}"
        return StudyKnob(self.name, key, default, self.title, label, self.cost, self.is_load, self.is_quiet)


def _max_batches(config: Config, baseline: Measurement) -> Iterable[int]:
    """A higher limit changes nothing unless batches reach this one."""
    limit = config.engine.max_batch
    may_hold_back = baseline.steps is None or max(baseline.steps.decode_by_batch, default=0) == limit
    return (batch for batch in config.search.max_batches if may_hold_back or batch < limit)


def _prefill_chunk_key(config: Config) -> str:
    return "engine.prefill_chunk" if config.arm.name == "aggregated" else "context.prefill_chunk"


def _prefill_chunks(config: Config, baseline: Measurement) -> Iterable[int]:
    """Chunks that hold every prompt at once all run alike, so one stands for them."""
    prompt_lengths = sorted(len(request.prompt_token_ids) for request in baseline.requests)
    in_flight = sum(prompt_lengths[-config.workload.concurrency :])
    chunks = (*reversed(config.search.prefill_chunks), config.value_of(_prefill_chunk_key(config)))
    return {min(chunk, in_flight): chunk for chunk in chunks}.values()


def _prefill_graphs(config: Config, baseline: Measurement) -> Iterable[list[int]]:
    sizes = config.engine.prefill_graphs
    extended = extended_sizes(sizes, prefill_steps(config, baseline), config.search.max_graphs)
    return [extended] if len(extended) > len(sizes) else []


def _searched_prefill_graphs(config: Config) -> tuple[int, ...] | None:
    """None keeps a list that nobody chose out of every trial's name."""
    is_given = any(leaf.key == "engine.prefill_graphs" for leaf in leaves_of(config.search.space))
    return config.engine.prefill_graphs if is_given else None


def _prefix_caches(config: Config, baseline: Measurement) -> Iterable[bool]:
    is_open = not (config.kv.prefix_cache or config.backend.own_prefix_cache)
    shares_enough = is_open and reusable_share(baseline.requests, config.kv.page_size) >= _WORTH_A_CACHE
    return [True] if shares_enough else []


def _concurrencies(config: Config, _: Measurement) -> Iterable[int]:
    return config.search.concurrencies


def _clients_label(config: Config) -> str:
    if config.seeks_capacity and config.most_in_flight == MAX_REQUESTS:
        return "open loop"
    return "{} clients" if config.workload.is_closed_loop else "at most {} in flight"


KNOBS = [
    Knob(DRAFT, "draft.name", other_drafts, "graphs", "draft", priority=4, only_if_auto=True, is_quiet=True),
    Knob(
        LENGTH,
        "draft.length",
        draft_lengths,
        "graphs",
        "draft length",
        priority=2,
        read=attrgetter("draft.tokens"),
    ),
    Knob(SCHEDULE, "draft.schedule", lambda *_: (), "graphs", "schedule"),  # the graph planner solves for one
    Knob("max_batch", "engine.max_batch", _max_batches, "graphs", "batch"),
    Knob(
        "prefill_chunk",
        _prefill_chunk_key,
        _prefill_chunks,
        "graphs",
        "prefill chunk",
        "chunk {}",
        priority=1,
    ),
    Knob(
        "prefill_graphs",
        "engine.prefill_graphs",
        _prefill_graphs,
        "graphs",
        "prefill graphs",
        priority=1,  # after the chunk, since these gain only where launches are slow
        read=_searched_prefill_graphs,
        only_if_auto=True,
    ),
    Knob(
        "prefix_cache",
        "kv.prefix_cache",
        _prefix_caches,
        "graphs",
        "prefix cache",
        priority=3,
        only_if_auto=True,
    ),
    Knob(
        "concurrency",
        "workload.concurrency",
        _concurrencies,
        "nothing",
        "clients",
        _clients_label,
        is_load=True,
    ),
]


def default_settings(config: Config, knobs: Sequence[Knob] = KNOBS) -> Settings:
    return Settings.default(config, [knob.in_study(config) for knob in knobs])


def open_knobs(knobs: Sequence[Knob], given: GivenConfig) -> list[str]:
    """The names of those that a new study has."""
    return [
        knob.name
        for knob in knobs
        if knob.is_given or not knob.only_if_auto or given.as_given(str(knob.key)) == "auto"
    ]


def knob_choices(
    config: Config, knobs: Sequence[Knob], baseline: Measurement, capabilities: Capabilities
) -> dict[str, list[Any]]:
    """The values of each knob that the backend can vary, from the knob that costs least to change."""

    def expense(knob: Knob) -> tuple[bool, bool, int, int]:
        restarts = capabilities.restarts_for(knob.in_study(config).key)
        return not knob.is_given, restarts, get_args(Cost).index(knob.cost), -knob.priority

    choices = {}
    for knob in sorted(knobs, key=expense):
        own = knob.in_study(config)
        if capabilities.can_vary(own.key):
            values = list(dict.fromkeys(map(frozen, [own.default, *knob.values(config, baseline)])))
            choices[knob.name] = sorted(values) if are_numbers(values) else values
    return without_idle_lengths(config, choices)


def are_numbers(values: Iterable[object]) -> bool:
    return all(type(value) in (int, float) for value in values)
