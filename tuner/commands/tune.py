"""`servetune tune`: a study, and the config that wins it."""

from contextlib import ExitStack

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.interrupts import is_interrupt, uninterrupted
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.start import JobPlan
from servetune.tuner.search.serving.knobs import KNOBS
from servetune.tuner.search.serving.tuning import Tuning
from servetune.tuner.search.serving.write_up import WriteUp
from servetune.tuner.trials.failure import GateFailed
from servetune.tuner.trials.results.tuning import TuneResult


def run(invocation: Invocation) -> None:
    given = invocation.given
    if not (given.capabilities.serves_the_config or given.provisional.search.concurrencies):
        raise BadInput(
            "backend.url: a running server keeps its settings, so `tune` can only trace its front over "
            "numbers of clients. Use search.objective=pareto and a closed loop, or let servetune start it."
        )
    plan = JobPlan("search", knobs=[knob.name for knob in KNOBS], shares_work=True)
    with open_judged_job(invocation, plan) as (job, judge), ExitStack() as engine:
        tuning = Tuning(job, judge)
        write_up = WriteUp(job, judge, tuning)
        try:
            verdict, final = tuning.search_and_decide(engine)
        except BaseException as error:
            if is_interrupt(error):
                write_up.conclude("keep_default", None, interrupted=True)
            raise
        with uninterrupted():
            result = write_up.conclude(verdict, final)
    if result.verdict == "infeasible":
        raise GateFailed(_why_infeasible(result))


def _why_infeasible(result: TuneResult) -> str:
    binding = result.binding
    if not binding:
        return f"every trial has a graph size that is not trusted: {result.graphs.suspect_sizes}."
    value = "no value" if binding.value is None else f"{binding.value:.4g}"
    return (
        f"no trial keeps the limits. {binding.name} binds: the closest, {binding.closest_trial}, "
        f"has {value} against {binding.limit:.4g}."
    )
