"""Holds a job's measurements to its gates, and writes up the one that the job ends on."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.acceptance import breakdown
from servetune.tuner.analysis.eval_size import small_eval_warnings
from servetune.tuner.analysis.gates import (
    attainment_gates,
    fixed_gates,
    gates_against,
    junit_xml,
    paired_gates,
)
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.analysis.reference import REFERENCE_FILE, Counts, Reference, conditions_of, counts_of
from servetune.tuner.analysis.speed import ReferenceSpeed, load_of, speed_gates, speed_of
from servetune.tuner.backends.base import Backend
from servetune.tuner.base.files import check_writable, write, write_rows
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job, no_gates
from servetune.tuner.jobs.request_times import request_times
from servetune.tuner.jobs.speed_runs import speed_notices
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.stores.results import REQUEST_TIMES_FILE
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import GateFailed, succeeded
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.serving import ServingFields
from servetune.tuner.trials.trial import Loaded, Trial


@dataclass(frozen=True)
class Judged:
    trial: Trial
    measurement: Measurement
    gates: list[Gate]

    @property
    def failed(self) -> list[Gate]:
        return [gate for gate in self.gates if not gate.passed]

    @property
    def broken_sizes(self) -> set[int]:
        return {gate.graph_size for gate in self.failed if gate.graph_size}

    @property
    def proven_sizes(self) -> set[int]:
        return {gate.graph_size for gate in self.gates if gate.graph_size and gate.passed and gate.conclusive}

    @property
    def unproven_sizes(self) -> set[int]:
        """Graphs that ran, and that either failed or ran too little to tell."""
        if steps := self.measurement.steps:
            return set(steps.replays_by_size) - self.proven_sizes
        # On a server, any graph that the clients can reach may have run.
        sizes, clients = self.trial.config.graphs.batch_sizes, self.trial.config.most_in_flight
        return set(sizes[: bisect_left(sizes, clients) + 1])

    def enforce(self) -> None:
        if self.failed:
            more = f"; {len(self.failed) - 1} more failed" if len(self.failed) > 1 else ""
            raise GateFailed(f"{self.failed[0]}{more}.")


class Judge:
    def __init__(self, job: Job[Any], reference: Reference | None) -> None:
        self._job = job
        self.reference = reference
        self._controls: dict[str, tuple[Counts, ...]] = {}  # by the control's config
        self._measuring: set[str] = set()
        self._baseline: tuple[object, tuple[Counts, ...]] | None = None

    def test_against(self, baseline: Trial, run: Measurement) -> None:
        """In place of controls, which would each take a start of a server."""
        self._baseline = _speculation(baseline.config), counts_of(run)

    def against_controls(self, trial: Trial, run: Measurement, backend: Backend | None = None) -> list[Gate]:
        """There is one for each of the trial's draft lengths."""
        draft = trial.config.draft
        fixed = [draft.model_copy(update={"length": n, "schedule": None}) for n in sorted(draft.lengths) if n]
        controls = [self.control(trial, each, backend) for each in (fixed if draft.schedule else [draft])]
        return paired_gates(trial.config.gates, counts_of(run), *controls, scheduled=draft.follows_the_load)

    def control(self, trial: Trial, draft: DraftConfig, backend: Backend | None = None) -> tuple[Counts, ...]:
        """This draft on the plainest path: one process, no graphs, no reused KV."""
        base = trial.loaded_config
        plainest = base.model_copy(update={"draft": draft}).changed(
            {
                "arm.name": "aggregated",
                "graphs.batch_sizes": [],
                "engine.prefill_graphs": [],
                "draft.kv": "separate",
                "kv.prefix_cache": False,
                "workload.concurrency": max(base.workload.concurrency, base.engine.max_batch),
                "workload.rate": None,
                "workload.replay": False,
                "workload.warm_up": max(base.workload.warm_up, 1),
                "probes.logit_requests": 0,
                "probes.eval": None,
            }
        )
        key, control = plainest.model_dump_json(), Trial(plainest, base=base)
        while key in self._measuring:  # on another worker
            with self._job.pool.turns.waiting():
                time.sleep(0.1)
        if key not in self._controls:
            step, name = (
                StudyStep("control", (control,)),
                f"control: {draft.name}, draft length {draft.length}",
            )
            self._measuring.add(key)
            try:
                outcome = self._job.measure_once(step, name, control, lambda _: None, backend, no_gates)
            finally:
                self._measuring.remove(key)
            self._controls[key] = counts_of(succeeded(outcome, "The control run"))
        return self._controls[key]

    def judge(
        self, trial: Trial, measurement: Measurement, control: bool = False, backend: Backend | None = None
    ) -> Judged:
        """With `control`, a job that has no reference measures one of its own."""
        metrics = derive(measurement)
        gates = [*attainment_gates(trial.config, metrics), *fixed_gates(trial.config.gates, metrics)]
        scheduled = _is_scheduled(trial.config)
        if self.reference:
            gates += gates_against(self.reference, trial.config.gates, measurement, scheduled)
        elif self._baseline and measurement.draft_length:
            speculation, counts = self._baseline
            if speculation == _speculation(trial.config):
                gates += paired_gates(trial.config.gates, counts_of(measurement), counts, scheduled=scheduled)
        elif control and measurement.draft_length:
            gates += self.against_controls(trial, measurement, backend)
        return Judged(trial, measurement, [*gates, *self.speed_gates(trial, [measurement])])

    def speed_gates(self, trial: Trial, runs: Sequence[Measurement]) -> list[Gate]:
        """A trial under another load has none, and neither has one that only makes a shortlist."""
        config, theirs = trial.config, self.reference and self.reference.speed
        if not (theirs and runs and config.gates.speed_limits and load_of(config) == theirs.load):
            return []
        if self._job.given.shortlisted_on and self._job.study and not runs[0].is_of_a_server:
            return []
        return speed_gates(config.gates, list(map(speed_of, runs)), theirs.runs)

    def with_speed_of(self, judged: Judged, runs: Sequence[Measurement]) -> Judged:
        others = [gate for gate in judged.gates if not gate.speed]
        return replace(judged, gates=[*others, *self.speed_gates(judged.trial, runs)])

    def write_up(
        self,
        judged: Judged,
        repeats: Sequence[Measurement] = (),
        may_record: bool = True,
        timed: Sequence[Measurement] = (),
    ) -> tuple[ServingFields, list[Path]]:
        """Writes the reference and the JUnit file. Returns them, after what a result says of this run.

        `repeats` are pooled into the metrics. `timed` runs only give the reference its speed.
        """
        job, config, measurement = self._job, judged.trial.config, judged.measurement
        is_tested = (
            any(gate.name == "acceptance_length" for gate in judged.gates) or not measurement.draft_length
        )
        if self.reference and not is_tested and not judged.failed:
            cause = (
                "A server does not tell each round's length under a schedule, which is needed"
                if measurement.is_of_a_server and _is_scheduled(config)
                else "The run has too few requests or rounds"
            )
            job.warn("few_rounds", f"{cause} to test its acceptance against the reference.")
        job.note(*small_eval_warnings(judged.gates, len(measurement.answers), config.gates.tolerance))
        provisional = not (self.reference and is_tested)
        job.note(*speed_notices(config, judged.gates))
        is_at_its_own_rate = job.study and config.seeks_capacity
        speed = None if is_at_its_own_rate else ReferenceSpeed.of(config, timed or repeats or [measurement])
        reference = Reference.of(config, job.loaded, measurement, not judged.failed, speed)
        written = [
            write(config.out / REFERENCE_FILE, reference.model_dump_json()),
            write_rows(config.out / REQUEST_TIMES_FILE, request_times(measurement)),
        ]
        if judged.gates:
            written.append(write(config.out / "junit.xml", junit_xml(judged.gates, provisional)))
        if may_record and config.gates.record and not judged.failed:
            config.gates.record.mkdir(parents=True, exist_ok=True)
            write(config.gates.record / REFERENCE_FILE, reference.model_dump_json())
            job.note(f"Recorded as a reference in {config.gates.record}.")
        fields = ServingFields(
            **job.header(),
            gates=judged.gates,
            metrics=derive(*repeats or [measurement]),
            provisional=provisional,
            steps=measurement.steps,
            gemm=measurement.gemm,
            kv=measurement.kv,
            acceptance=breakdown(measurement, config.workload.concurrency)
            if measurement.draft_length
            else None,
        )
        return fields, written


def _is_scheduled(config: Config) -> bool:
    return config.draft.follows_the_load or config.backend.schedules_drafts


def _speculation(config: Config) -> object:
    return config.draft, {name: value for name, value in config.backend.args.items() if "specul" in name}


@contextmanager
def open_judged_job(
    invocation: Invocation, plan: JobPlan, check: Callable[[Backend, Config], None] = lambda *_: None
) -> Iterator[tuple[Job[Any], Judge]]:
    """`check` may refuse the loaded config, before anything is written."""
    early = invocation.given.provisional
    reference = Reference.read(early.gates.reference) if early.gates.reference else None
    if early.gates.speed_limits and early.seeks_capacity and plan.knobs is not None:
        raise BadInput(
            f"gates.{next(iter(early.gates.speed_limits))} compares runs under one load, and a search for "
            "capacity changes the load. Set it to null, or use `measure`."
        )
    if record := early.gates.record:
        check_writable("gates.record", record)
        if (record / REFERENCE_FILE).exists():
            raise BadInput(
                f"gates.record: {record} holds a reference already. Remove it, or name another folder."
            )
        if early.fault != "none":
            raise BadInput("gates.record: a run with a fault cannot be a reference. Use fault=none.")

    def prepare(backend: Backend, config: Config) -> Loaded:
        loaded = backend.load_once(config)
        check(backend, config)
        if reference:
            # A backend with settings of its own shows its draft length only once it has been measured.
            can = backend.capabilities
            has_its_own = config.backend.sets_speculation or (can.counts_drafts and not can.serves_the_config)
            length = None if has_its_own else config.draft.tokens
            reference.check_comparable(conditions_of(config, loaded.prompts_digest, length))
            reference.check_eval(loaded.eval_digest)
            if config.gates.speed_limits:
                reference.check_speed(config, backend.environment.device)
        return loaded

    with open_job(invocation, plan, prepare) as job:
        job.note(*reference.moved_checkpoints(job.config) if reference else ())
        if reference and reference.eval_digest and not job.loaded.eval_digest:
            job.note("gates.reference holds an eval, which is not tested without probes.eval.")
        yield job, Judge(job, reference)
