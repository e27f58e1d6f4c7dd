"""Holds a job's measurements to its gates, and writes up the one that the job ends on."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.acceptance import breakdown
from servetune.tuner.analysis.gates import Gate, fixed_gates, junit_xml, paired_gates
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.analysis.reference import REFERENCE_FILE, Counts, Reference, conditions_of, counts_of
from servetune.tuner.backends.base import Backend, Loaded
from servetune.tuner.base.console import results
from servetune.tuner.config import auto
from servetune.tuner.config.schema import Config, DraftConfig
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.start import open_job
from servetune.tuner.trials.trial import GateFailed, Measurement, Trial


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
        sizes, clients = self.trial.config.graphs.batch_sizes, self.trial.config.workload.concurrency
        return set(sizes[: bisect_left(sizes, clients) + 1])

    def enforce(self) -> None:
        if self.failed:
            more = f"; {len(self.failed) - 1} more failed" if len(self.failed) > 1 else ""
            raise GateFailed(f"{self.failed[0]}{more}.")


class Judge:
    def __init__(self, job: Job, reference: Reference | None) -> None:
        self._job = job
        self.reference = reference
        self._controls: dict[DraftConfig, tuple[Counts, ...]] = {}
        self._measuring: set[DraftConfig] = set()

    def control(self, config: Config, backend: Backend | None = None) -> tuple[Counts, ...]:
        """The same head and draft length on the plainest path: one process, no graphs, KV of its own."""
        config = config.model_copy(update={"engine": self._job.config.engine})  # whichever trial asks first
        clients = max(self._job.config.workload.concurrency, config.engine.max_batch)
        plainest = config.changed(
            {
                "arm.name": "aggregated",
                "graphs.batch_sizes": [],
                "engine.prefill_graphs": [],
                "draft.kv": "separate",
                "workload.concurrency": clients,
                "workload.rate": None,
                "workload.replay": False,
                "workload.warm_up": max(config.workload.warm_up, 1),
                "probes.logit_requests": 0,
            }
        )
        draft = plainest.draft
        while draft in self._measuring:  # on another worker
            with self._job.pool.turns.waiting():
                time.sleep(0.1)
        if draft not in self._controls:
            key, name = f"control/{draft.length}", f"control: {draft.name}, draft length {draft.length}"
            self._measuring.add(draft)
            try:
                outcome = self._job.measure_once(
                    key, name, "control", Trial(plainest), lambda _: None, backend
                )
            finally:
                self._measuring.remove(draft)
            self._controls[draft] = counts_of(succeeded(outcome, "The control run"))
        return self._controls[draft]

    def judge(
        self,
        trial: Trial,
        measurement: Measurement,
        control: bool = False,
        backend: Backend | None = None,
    ) -> Judged:
        """With `control`, a job that has no reference measures one of its own."""
        gates = fixed_gates(trial.config.gates, derive(measurement))
        if self.reference:
            self.reference.check_comparable({"draft.length": measurement.draft_length})
            gates += paired_gates(trial.config.gates, counts_of(measurement), self.reference.requests)
        elif control and measurement.draft_length:
            gates += paired_gates(
                trial.config.gates, counts_of(measurement), self.control(trial.config, backend)
            )
        return Judged(trial, measurement, gates)

    def conclude(
        self,
        judged: Judged,
        sections: Mapping[str, Any],
        files: Sequence[Path] = (),
        repeats: Sequence[Measurement] = (),
        may_record: bool = True,
    ) -> None:
        """Writes the result and its gates, and prints the summary."""
        job, config, measurement = self._job, judged.trial.config, judged.measurement
        tested = (
            any(gate.name == "acceptance_length" for gate in judged.gates) or not measurement.draft_length
        )
        if self.reference and not tested:
            job.note("The run has too few requests or rounds to test its acceptance against the reference.")
        provisional = not (self.reference and tested)
        reference = Reference.of(config, job.loaded.prompts_digest, measurement, not judged.failed)
        written = [*files, run_folder.write(config.out / REFERENCE_FILE, reference.model_dump_json())]
        if judged.gates:
            written.append(run_folder.write(config.out / "junit.xml", junit_xml(judged.gates, provisional)))
            job.tracked.tag(
                "gates", "failed" if judged.failed else "provisional" if provisional else "passed"
            )
        if may_record and config.gates.record and not judged.failed:
            config.gates.record.mkdir(parents=True, exist_ok=True)
            run_folder.write(config.gates.record / REFERENCE_FILE, reference.model_dump_json())
            job.note(f"Recorded as a reference in {config.gates.record}.")
        serving = {
            "gates": [asdict(gate) for gate in judged.gates],
            "provisional": provisional,
            **measurement.insides(),
        }
        if measurement.draft_length:
            serving["acceptance"] = breakdown(measurement, config.workload.concurrency)
        results.print(summary(job.save(derive(*repeats or [measurement]), {**serving, **sections}, written)))


@contextmanager
def open_judged_job(command: str, given: Mapping[str, Any]) -> Iterator[tuple[Job, Judge]]:
    early = auto.settle(given)
    reference = Reference.read(early.gates.reference) if early.gates.reference else None
    if record := early.gates.record:
        run_folder.check_writable("gates.record", record)
        if (record / REFERENCE_FILE).exists():
            raise BadInput(
                f"gates.record: {record} holds a reference already. Remove it, or name another folder."
            )
        if early.fault != "none":
            raise BadInput("gates.record: a run with a fault cannot be a reference. Use fault=none.")

    def prepare(backend: Backend, config: Config) -> Loaded:
        loaded = backend.load(config)
        if reference:
            reference.check_comparable(conditions_of(config, loaded.prompts_digest))
        return loaded

    with open_job(command, given, prepare) as job:
        yield job, Judge(job, reference)
