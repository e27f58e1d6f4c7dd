"""Changes one variable at a time, to find what a drop in acceptance depends on.

Each variant is held against a control with its own head, so that a weaker head is not taken for a fault,
nor a fault for a weaker head.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from servetune.tuner.analysis.metrics import derive
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.base.text import as_typed, quoted
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.graph_lists import sizes_above
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.judge import Judge, Judged
from servetune.tuner.trials.failure import Failure, RunFailed, succeeded
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.serving import FailedExperiment, MeasuredExperiment
from servetune.tuner.trials.trial import Trial

_SIZE_ATTEMPTS = 4
_GROUPS = {"arm.name": "arm", "draft.name": "draft"}


@dataclass(frozen=True)
class Variant:
    variable: str
    key: str
    changes: dict[str, Any]

    @property
    def overrides(self) -> list[str]:
        return [
            f"{_GROUPS.get(key, key)}={quoted(value) if key == 'draft.path' else as_typed(value)}"
            for key, value in self.changes.items()
        ]


class Diagnosis:
    def __init__(self, job: Job[Any], judge: Judge) -> None:
        self._job, self._judge = job, judge
        self.experiments: list[MeasuredExperiment | FailedExperiment] = []
        self.untested: dict[str, str] = {}  # by variable, why the backend cannot change it
        self._latest: Judged | None = None
        self.suspect = succeeded(self._run(Variant("as given", "", {}), "suspect"), "The config")
        if not self.suspect.measurement.draft_length:
            raise RunFailed("The server counts no drafts, so it has no acceptance to diagnose.")
        if not any(gate.name == "acceptance_length" for gate in self.suspect.gates):
            job.warn(
                "few_rounds",
                "There are too few rounds to test. Raise workload.requests or workload.max_tokens.",
            )

    def clearing_variants(self) -> list[Variant]:
        """The single changes that remove the drop, the least invasive first."""
        config = self._job.config
        eager = Variant("graph or eager", "graphs.batch_sizes", {"graphs.batch_sizes": []})
        in_graphs = bool(config.graphs.batch_sizes) and self.clears(eager)
        larger = self._larger_graphs() if in_graphs else None
        clearing = [larger] if larger else []
        clearing += filter(self.clears, _settings(config))
        if in_graphs:
            clearing.append(eager)
        clearing += filter(self.clears, _deployment(config, self._job.backend.capabilities))
        return clearing

    def clears(self, variant: Variant, stage: str = "variant") -> bool:
        """Passing is not enough, since a test on few rounds passes easily: most of the drop must be gone."""
        config = self._job.config
        if reason := self._job.backend.cannot_vary(config, config.changed(variant.changes)):
            self.untested[variant.variable] = reason
            return False
        outcome = self._run(variant, stage)
        if isinstance(outcome, Failure):
            return False
        worst, broken = max(gate.drop for gate in self.suspect.failed), self.suspect.broken_sizes
        cleared = (
            not outcome.failed
            and all(gate.drop < worst / 2 for gate in outcome.gates if gate.graph_size is None)
            and (broken.isdisjoint(outcome.unproven_sizes) or not broken.isdisjoint(outcome.proven_sizes))
        )
        self.experiments[-1] = self.experiments[-1].model_copy(update={"drop_gone": cleared})
        return cleared

    def _larger_graphs(self) -> Variant | None:
        """Pads batches past the sizes that fail, and again if the next size fails too."""
        sizes, failing = self._job.config.graphs.batch_sizes, self.suspect
        for _ in range(_SIZE_ATTEMPTS):
            bad = failing.broken_sizes or failing.unproven_sizes
            if not bad:
                break
            kept = [size for size in sizes if size > max(bad) or size in failing.proven_sizes]
            sizes = tuple(kept if max(kept, default=0) > max(bad) else kept + sizes_above(max(bad), 1))
            changes = {"graphs.batch_sizes": list(sizes), "graphs.padding": True}
            variant = Variant("graph size", "graphs.batch_sizes", changes)
            if self.clears(variant):
                return variant
            failing = self._latest or failing
        return None

    def _run(self, variant: Variant, stage: str) -> Judged | Failure:
        trial = Trial(
            self._job.config.changed(variant.changes), self._job.given_tiles.tiles, self._job.config
        )
        name = " ".join(
            [f"{'remedy' if stage == 'remedy' else variant.variable}:", *variant.overrides]
        ).rstrip(":")
        tried: dict[str, Any] = {"variable": variant.variable, "stage": stage, "overrides": variant.overrides}
        with progress_bar(name) as progress:
            measured = self._job.run_trial(name, stage, trial, progress, gates_of=self._acceptance_gates)
            if isinstance(measured, Failure):
                self.experiments.append(FailedExperiment(**tried, failure=measured.reason))
                say(f"{name} failed: {measured.reason}")
                return measured
        gates = self._acceptance_gates(trial, measured)
        self._latest = Judged(trial, measured, gates)
        self.experiments.append(
            MeasuredExperiment(
                **tried,
                acceptance_length=derive(measured).get("acceptance_length"),
                control_length=next((g.reference for g in gates if g.name == "acceptance_length"), None),
                failed_gates=[gate.name for gate in self._latest.failed],
            )
        )
        return self._latest

    def _acceptance_gates(self, trial: Trial, run: Measurement) -> list[Gate]:
        gates = self._judge.against_controls(trial, run)
        return [gate for gate in gates if gate.name.startswith("acceptance")]


def _settings(config: Config) -> Iterator[Variant]:
    """Changes that keep the head and the arm."""
    draft = config.draft
    if draft.follows_the_load and 0 in draft.lengths:
        unpaused = [[batch, length or 1] for batch, length in draft.steps]
        yield Variant("pauses in drafting", "draft.schedule", {"draft.schedule": unpaused})
    elif draft.follows_the_load:
        yield Variant(
            "draft schedule", "draft.schedule", {"draft.schedule": None, "draft.length": draft.tokens}
        )
    if config.graphs.batch_sizes:
        yield Variant("padded or exact", "graphs.padding", {"graphs.padding": not config.graphs.padding})
    if config.engine.prefill_graphs:
        yield Variant("prefill graphs", "engine.prefill_graphs", {"engine.prefill_graphs": []})
    if draft.has_a_head:
        yield Variant(
            "draft KV path", "draft.kv", {"draft.kv": "unified" if draft.kv == "separate" else "separate"}
        )
    if config.kv.prefix_cache:
        yield Variant("prefix cache", "kv.prefix_cache", {"kv.prefix_cache": False})
    is_warm = config.workload.warm_up >= config.workload.concurrency
    warm_up = 0 if is_warm else config.workload.requests
    yield Variant("cold or warm", "workload.warm_up", {"workload.warm_up": warm_up})


def _deployment(config: Config, capabilities: Capabilities) -> Iterator[Variant]:
    # A running server's graphs cannot be changed, but the batch that picks one can.
    most = config.engine.max_batch
    if not capabilities.can_vary("graphs.batch_sizes") and config.workload.concurrency < most:
        yield Variant("batch size", "workload.concurrency", {"workload.concurrency": most})
    other_arm = "aggregated" if config.arm.name == "disaggregated" else "disaggregated"
    yield Variant("arm", "arm", {"arm.name": other_arm})
    unpinned = {"draft.revision": None} if config.draft.revision else {}
    if other := config.diagnose.other_head:
        yield Variant("head", "draft", {"draft.name": "eagle3", "draft.path": other} | unpinned)
    elif other := {"gqa": "mha", "mha": "gqa"}.get(config.draft.name):
        yield Variant("head", "draft", {"draft.name": other})
