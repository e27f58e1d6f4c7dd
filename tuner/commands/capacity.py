"""`servetune capacity`: the highest arrival rate that keeps the limits, with its replicas and cost."""

from dataclasses import replace

from servetune.tuner.base.console import progress_bar
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import no_gates
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.start import JobPlan
from servetune.tuner.search.capacity.runs import (
    best_attainment,
    check_has_a_rate,
    on_one_server,
    one_pass,
    search_capacity,
)
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import GateFailed, succeeded
from servetune.tuner.trials.results.capacity import CapacityResult


def run(invocation: Invocation) -> None:
    check_has_a_rate(invocation.given.provisional)
    with open_judged_job(invocation, JobPlan(knobs=())) as (job, judge):
        config = job.config
        capacity, search = search_capacity(
            job, job.default, config.workload.rate, lambda: job.budget_spent() < 1
        )
        trial = replace(on_one_server(job.default), offer=one_pass(config, capacity.rate))
        with progress_bar("The workload, once") as progress:
            step = StudyStep("pass", turn=(capacity.rate or 0,))
            outcome = job.measure_once(step, "the workload, once", trial, progress, gates_of=no_gates)
        job.backend.stop_server()
        measurement = succeeded(outcome, "The last run")
        job.keep_notes_and_versions(measurement)
        figures = capacity.metrics | ({} if capacity.rate else {"attainment": best_attainment(search)})
        judged = judge.judge(job.default, replace(measurement, figures=measurement.figures | figures))
        run_folder.clear(config.out)
        fields, files = judge.write_up(judged)
        job.conclude(CapacityResult(**fields, capacity=capacity), files)
    if not capacity.rate:
        raise GateFailed(f"no rate keeps the limits. {capacity.why_none(config.goodput)}")
    judged.enforce()
