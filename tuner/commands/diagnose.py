"""`servetune diagnose`: which variable a drop in acceptance depends on, and the change that removes it."""

from servetune.runtime.base.errors import BadInput
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.start import JobPlan
from servetune.tuner.search.diagnosis import Diagnosis
from servetune.tuner.trials.results.serving import DiagnoseResult


def run(invocation: Invocation) -> None:
    given = invocation.given
    if not given.capabilities.counts_drafts:
        raise BadInput(
            "backend: `diagnose` needs the counters of vllm, sglang, trtllm or servetune. Name the engine."
        )
    if given.provisional.draft.name == "none" and given.capabilities.serves_the_config:
        raise BadInput("draft: `diagnose` looks at acceptance, and this config has no draft. Name one.")
    with open_judged_job(invocation, JobPlan("diagnose")) as (job, judge):
        diagnosis = Diagnosis(job, judge)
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
        fields, files = judge.write_up(held)
        result = DiagnoseResult(
            **fields,
            dropped=bool(suspect.failed),
            conditions=list(dict.fromkeys(variant.key for variant in clearing)),
            cause=remedy.key if remedy else None,
            remedy=remedy.overrides if remedy else [],
            experiments=diagnosis.experiments,
            untested=diagnosis.untested,
        )
        job.conclude(result, files)
