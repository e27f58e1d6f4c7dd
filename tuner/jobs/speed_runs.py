"""The further runs that a speed gate or a new reference needs, and what to say of their outcome."""

from collections.abc import Iterator, Sequence
from typing import Any

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.analysis.reference import Reference
from servetune.tuner.analysis.speed import needs_another_run, speed_of
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job, no_gates
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.trial import Trial

_NO_PROBES = {"probes.logit_requests": 0, "probes.eval": None, "probes.multiple_choice": None}


def timed_runs(job: Job[Any], first: Measurement, reference: Reference | None) -> list[Measurement]:
    """With the first. A server is started anew for each, since a start has its own luck."""
    trial = Trial(job.config.changed(_NO_PROBES), job.default.tiles, base=job.config)
    runs, theirs = [first], reference.speed.runs if reference and reference.speed else None
    ours = [speed_of(first)]
    while needs_another_run(job.config.gates, ours, theirs):
        name = f"run {len(runs) + 1}"
        with progress_bar(f"Timing {name} of at most {job.config.gates.max_runs}") as progress:
            outcome = job.run_trial(name, "speed", trial, progress, gates_of=no_gates)
        runs.append(succeeded(outcome, f"Timed {name}"))
        ours.append(speed_of(runs[-1]))
    return runs


def speed_notices(config: Config, gates: Sequence[Gate]) -> Iterator[Notice]:
    is_settled = any(gate.speed and gate.conclusive and not gate.passed for gate in gates)
    for gate in () if is_settled else gates:
        if gate.speed and gate.speed.interval and not gate.conclusive:
            (low, high), speed = gate.speed.interval, gate.speed
            mend = (
                "Record the reference with gates.record and this gate, so that it has more runs"
                if speed.reference_runs < speed.runs
                else "Raise gates.max_runs or workload.requests"
            )
            yield RunWarning(
                "noisy_speed",
                f"The runs are too noisy to settle {gate.name}: its 95% interval, {low:.1%} to {high:.1%}, "
                f"holds the limit of {gate.limit:.1%}. {mend}.",
            )
    if config.gates.max_throughput_drop is not None and not config.workload.is_closed_loop:
        yield (
            "The arrivals set the throughput until the server is overloaded, so gates.max_throughput_drop "
            "sees only that. gates.max_latency_rise sees a smaller loss."
        )
