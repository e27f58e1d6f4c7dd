"""`servetune tune`: a study, and the config that wins it."""

from contextlib import ExitStack
from dataclasses import replace

from servetune.tuner.base.interrupts import is_interrupt, uninterrupted
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.start import JobPlan
from servetune.tuner.search.capacity.objective import measure_capacities
from servetune.tuner.search.capacity.runs import check_has_a_rate
from servetune.tuner.search.engine.knobs import engine_knobs
from servetune.tuner.search.engine.setup import check_flags, for_tuning, runs_on_an_engine
from servetune.tuner.search.engine.tuning import EngineTuning
from servetune.tuner.search.serving.given_space import with_given_space
from servetune.tuner.search.serving.knobs import KNOBS, open_knobs
from servetune.tuner.search.serving.tuning import Tuning
from servetune.tuner.search.serving.write_up import WriteUp
from servetune.tuner.trials.failure import GateFailed
from servetune.tuner.trials.results.tuning import TuneResult


def run(invocation: Invocation) -> None:
    given = for_tuning(invocation.given, invocation.typed_keys)
    on_an_engine = runs_on_an_engine(given)
    early = given.provisional
    if early.seeks_capacity:
        check_has_a_rate(early)
    built_in = engine_knobs(early) if on_an_engine else KNOBS
    names = open_knobs(with_given_space(built_in, early, lambda *_: early), given)
    plan = JobPlan("search", knobs=names, shares_work=True)
    check = check_flags if on_an_engine else lambda *_: None
    with (
        open_judged_job(replace(invocation, given=given), plan, check) as (job, judge),
        ExitStack() as engine,
    ):

        def settled(key: str, value: object) -> Config:
            return given.changed({key: value}).settled(job.config.device, job.loaded.stored_as)

        knobs = with_given_space(built_in, job.config, settled)
        if job.config.seeks_capacity:
            measure_capacities(job)
        tuning = (EngineTuning if on_an_engine else Tuning)(job, judge, knobs)
        write_up = WriteUp(job, judge, tuning)
        try:
            verdict, final = tuning.search_and_decide(engine)
            if job.config.seeks_capacity and verdict != "infeasible":
                tuning.size(final.challenger if final and verdict == "improved" else tuning.standings.default)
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
