"""The result of `tune`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.findings import BindingLimit, EngineChanges, Gain, Gate, Metrics
from servetune.tuner.trials.results.base import Stored, optional
from servetune.tuner.trials.results.benchmarks import TunedTile
from servetune.tuner.trials.results.capacity import Capacity, Saving
from servetune.tuner.trials.results.serving import ServingResult
from servetune.tuner.trials.settings import Settings, StudyKnob

Verdict = Literal["improved", "keep_default", "infeasible"]
DEFAULT_TRIAL = "default"


class StoredSettings(Stored):
    """Beside the graph list it holds each knob's value, under that knob's name."""

    model_config = ConfigDict(extra="allow")

    graphs: GraphsConfig
    pinned: dict[str, Any] | None = optional()  # by config key, so that a fresh start runs as it did


class ScoredTrial(StoredSettings):
    name: str
    tuned_shapes: int | None  # not known of a stale trial of format 1
    metrics: Metrics
    feasible: bool
    in_space: bool
    failed_gates: list[str]
    stale: bool | None = optional()  # measured with other code, so it has no part in the verdict
    live: bool | None = optional()  # on a server that was started with other settings
    took_s: float | None = optional()  # on a started server, with its start


class FailedTrial(StoredSettings):
    name: str | None = optional()
    failure: str | None = optional()
    pruned: str | None = optional()
    stale: bool | None = optional()


class ParetoPoint(ScoredTrial):
    config: str  # the name of its file


class ConfirmedSide(ScoredTrial):
    repeats: list[float]
    starts: int | None = optional()  # of a server, each with as many of the repeats


class Confirmation(Stored):
    gain: Gain
    default: ConfirmedSide
    tuned: ConfirmedSide


class StudyLabel(Stored):
    name: str
    resumed: bool


class GraphFindings(Stored):
    histogram: dict[int, int]  # the default config's decode steps, by live batch
    step_ms: dict[int, float]  # this and the next three are by graph size
    own_bytes: dict[int, int]
    pool_bytes: dict[int, int]
    capture_s: dict[int, float]
    proposed: list[int]
    suspect_sizes: list[int]


class ScheduleFindings(Stored):
    """What the draft schedule was solved from. Each mapping is by draft length."""

    draft: str
    tokens_per_step: dict[int, float]  # modelled from the acceptance at the longest length
    step_ms: dict[int, dict[int, float]]  # then by graph size
    host_ms: dict[int, float] = Field(default_factory=dict)  # by graph size; no step is quicker
    proposed: Sequence[tuple[int, int]]  # empty if drafting pays at no batch


class JudgedPrecision(Stored):
    settings: dict[str, Any]  # by key, those in which the precisions differ
    trial: str
    speed: float  # the first objective
    passed: bool
    gates: list[Gate]  # on accuracy


class PrecisionFindings(Stored):
    judged: list[JudgedPrecision]
    gate_cost: float | None  # the share of the fastest one's speed that the fastest to pass lacks


def _knobs_of_format_1(fields: dict[str, Any]) -> list[StudyKnob]:
    """The first results name no knobs, and all have these four."""
    config: Config = fields["config"]
    chunk_key = "engine.prefill_chunk" if config.arm.name == "aggregated" else "context.prefill_chunk"
    chunk, clients = config.value_of(chunk_key), config.workload.concurrency
    return [
        StudyKnob(
            "draft_length", "draft.length", config.draft.tokens, "draft length", "draft length {}", "graphs"
        ),
        StudyKnob("max_batch", "engine.max_batch", config.engine.max_batch, "batch", "batch {}", "graphs"),
        StudyKnob("prefill_chunk", chunk_key, chunk, "prefill chunk", "chunk {}", "graphs"),
        StudyKnob("concurrency", "workload.concurrency", clients, "clients", "{} clients", "nothing", True),
    ]


def missed_share(config: Config, metrics: Metrics) -> float | None:
    """None if few enough miss, or if the load was chosen to keep the limits."""
    good = None if config.seeks_capacity else metrics.get("good_share")
    return 1 - good if good is not None and good < config.capacity.attainment else None


class TuneResult(ServingResult):
    verdict: Verdict
    interrupted: bool
    study: StudyLabel
    objective: Sequence[str]
    best: StoredSettings | None
    confirmation: Confirmation | None
    binding: BindingLimit | None
    pareto: list[ParetoPoint]
    # By name, each trial that was measured again for the front. None if that run failed.
    second_runs: dict[str, ScoredTrial | None] = Field(default_factory=dict)
    knobs: list[StudyKnob] = Field(default_factory=_knobs_of_format_1)
    space: dict[str, list[Any]]  # by knob, the values that were searched
    graphs: GraphFindings
    precision: PrecisionFindings | None = optional()
    schedule: ScheduleFindings | None = optional()
    tiles: list[TunedTile]
    copy_gb_s: float | None
    importance: dict[str, float]
    trials: list[Annotated[ScoredTrial | FailedTrial, Field(union_mode="left_to_right")]]
    server_starts: int = 0  # in all commands of the study
    changes: EngineChanges | None = optional()  # from the baseline to the winner, for a started server
    refused: Sequence[FailedTrial] = ()  # before any load or start, so they cost no trial
    capacity: Capacity | None = optional()  # of the config in best.yaml, from a full search
    saving: Saving | None = optional()

    @property
    def missed_share(self) -> float | None:
        """Of the requests under the config in best.yaml, if more miss their limits than may."""
        return missed_share(self.config, self.metrics) if self.best else None

    @property
    def is_sound(self) -> bool:
        return super().is_sound and self.verdict != "infeasible"

    @property
    def served_config(self) -> Config:
        return self.config_of(self.best) if self.best else self.config

    @property
    def described_trial(self) -> str:
        """The name of the one that its metrics and gates are of."""
        if self.confirmation and self.verdict == "improved":
            return self.confirmation.tuned.name
        scored = (trial for trial in self.trials if isinstance(trial, ScoredTrial) and not trial.stale)
        leaders = (trial.name for trial in scored if self.interrupted and trial.metrics == self.metrics)
        return next(leaders, DEFAULT_TRIAL)

    @property
    def searched_knobs(self) -> list[StudyKnob]:
        """Those with more than one value to choose from, in the order of the search."""
        by_name = {knob.name: knob for knob in self.knobs}
        return [by_name[name] for name, values in self.space.items() if len(values) > 1]

    def settings_of(self, stored: StoredSettings) -> Settings:
        return Settings.default(self.config, self.knobs).with_stored(stored.plain())

    def config_of(self, stored: StoredSettings) -> Config:
        return self.settings_of(stored).applied_to(self.config)
