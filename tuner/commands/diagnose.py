"""`servetune diagnose`: changes one variable at a time, to find what a drop in acceptance depends on.

Each variant is held against a control with its own head, so that a weaker head is not taken for a fault,
nor a fault for a weaker head.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.gates import paired_gates
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.analysis.reference import counts_of
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.cli.overrides import as_typed, quoted
from servetune.tuner.config import auto
from servetune.tuner.config.graph_lists import sizes_above
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.judge import Judge, Judged, open_judged_job
from servetune.tuner.trials.trial import Failure, RunFailed, Trial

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


def run(given: Mapping[str, Any]) -> None:
    early = auto.settle(given)
    if early.backend.name == "openai":
        raise BadInput("backend: `diagnose` needs the counters of vllm, sglang or trtllm. Name the engine.")
    if early.draft.name == "none" and not early.backend.url:
        raise BadInput("draft: `diagnose` looks at acceptance, and this config has no draft. Name one.")
    with open_judged_job("diagnose", given) as (job, judge):
        diagnosis = _Diagnosis(job, judge)
        suspect = diagnosis.suspect
        clearing = diagnosis.clearing_variants() if suspect.failed else []
        # A second, fresh run keeps a variant that passed by luck from being recommended.
        remedy = next((variant for variant in clearing if diagnosis.clears(variant, "remedy")), None)
        held = judge.judge(job.default, suspect.measurement, control=True)
        if not suspect.failed and held.failed:
            job.note(
                "The config accepts as many drafts as its head does on the plainest path, yet fails a gate. "
                "The difference lies in the head, the target or the gate's limit."
            )
        sections = {
            "dropped": bool(suspect.failed),
            "conditions": list(dict.fromkeys(variant.key for variant in clearing)),
            "cause": remedy.key if remedy else None,
            "remedy": remedy.overrides if remedy else [],
            "experiments": diagnosis.experiments,
            "untested": diagnosis.untested,
        }
        judge.conclude(held, sections)


class _Diagnosis:
    def __init__(self, job: Job, judge: Judge) -> None:
        self._job, self._judge = job, judge
        self.experiments: list[dict[str, Any]] = []
        self.untested: dict[str, str] = {}  # by variable, why the backend cannot change it
        self._latest: Judged | None = None
        self.suspect = succeeded(self._run(Variant("as given", "", {}), "suspect"), "The config")
        if not self.suspect.measurement.draft_length:
            raise RunFailed("The server counts no drafts, so it has no acceptance to diagnose.")
        if not any(gate.name == "acceptance_length" for gate in self.suspect.gates):
            job.note("There are too few rounds to test. Raise workload.requests or workload.max_tokens.")

    def clearing_variants(self) -> list[Variant]:
        """The single changes that remove the drop, the least invasive first."""
        config = self._job.config
        eager = Variant("graph or eager", "graphs.batch_sizes", {"graphs.batch_sizes": []})
        in_graphs = bool(config.graphs.batch_sizes) and self.clears(eager)
        larger = self._larger_graphs() if in_graphs else None
        settings, deployment = (
            [v for v in found if self.clears(v)] for found in (_settings(config), _deployment(config))
        )
        return [*filter(None, [larger]), *settings, *[eager] * in_graphs, *deployment]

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
        self.experiments[-1]["drop_gone"] = cleared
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
            if self.clears(variant := Variant("graph size", "graphs.batch_sizes", changes)):
                return variant
            failing = self._latest or failing
        return None

    def _run(self, variant: Variant, stage: str) -> Judged | Failure:
        trial = Trial(self._job.config.changed(variant.changes), self._job.given.tiles)
        name = " ".join(
            [f"{'remedy' if stage == 'remedy' else variant.variable}:", *variant.overrides]
        ).rstrip(":")
        record = {
            "variable": variant.variable,
            "stage": stage,
            "overrides": variant.overrides,
            "drop_gone": False,
        }
        self.experiments.append(record)
        with progress_bar(name) as progress:
            measured = self._job.run_trial(name, stage, trial, progress)
            if isinstance(measured, Failure):
                record["failure"] = measured.reason
                say(f"{name} failed: {measured.reason}")
                return measured
            gates = paired_gates(trial.config.gates, counts_of(measured), self._judge.control(trial.config))
        self._latest = Judged(trial, measured, [gate for gate in gates if gate.name.startswith("acceptance")])
        record["acceptance_length"] = derive(measured).get("acceptance_length")
        record["control_length"] = next((g.reference for g in gates if g.name == "acceptance_length"), None)
        record["failed_gates"] = [gate.name for gate in self._latest.failed]
        return self._latest


def _settings(config: Config) -> Iterator[Variant]:
    """Changes that keep the head and the arm."""
    if config.graphs.batch_sizes:
        yield Variant("padded or exact", "graphs.padding", {"graphs.padding": not config.graphs.padding})
    if config.engine.prefill_graphs:
        yield Variant("prefill graphs", "engine.prefill_graphs", {"engine.prefill_graphs": []})
    yield Variant(
        "draft KV path", "draft.kv", {"draft.kv": "unified" if config.draft.kv == "separate" else "separate"}
    )
    is_warm = config.workload.warm_up >= config.workload.concurrency
    warm_up = 0 if is_warm else config.workload.requests
    yield Variant("cold or warm", "workload.warm_up", {"workload.warm_up": warm_up})


def _deployment(config: Config) -> Iterator[Variant]:
    # A running server's graphs cannot be changed, but the batch that picks one can.
    if config.backend.url and config.workload.concurrency < (most := config.engine.max_batch):
        yield Variant("batch size", "workload.concurrency", {"workload.concurrency": most})
    other_arm = "aggregated" if config.arm.name == "disaggregated" else "disaggregated"
    yield Variant("arm", "arm", {"arm.name": other_arm})
    if other := config.diagnose.other_head:
        yield Variant("head", "draft", {"draft.name": "eagle3", "draft.path": other})
    elif other := {"gqa": "mha", "mha": "gqa"}.get(config.draft.name):
        yield Variant("head", "draft", {"draft.name": other})
