"""`servetune measure`: one configuration, run again only if its speed is to be gated or recorded."""

from dataclasses import asdict

from servetune.tuner.base.console import progress_bar
from servetune.tuner.base.files import write_rows
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.speed_runs import timed_runs
from servetune.tuner.jobs.start import JobPlan
from servetune.tuner.stores.results import OUTPUTS_FILE
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.results.serving import ServingResult


def run(invocation: Invocation) -> None:
    with open_judged_job(invocation, JobPlan()) as (job, judge):
        with progress_bar(f"Serving {job.config.workload.name}") as progress:
            measurement = succeeded(job.backend.measure(job.default, progress), "The measurement")
        job.keep_notes_and_versions(measurement)
        texts = job.backend.texts(job.config.model, measurement)
        rows = (
            {
                "prompt_token_ids": request.prompt_token_ids,
                "output_token_ids": None if request.unnamed_tokens else request.output_token_ids,
                "text": text,
                **({"failure": request.failure} if request.failure else {}),
            }
            for request, text in zip(measurement.requests, texts, strict=True)
        )
        outputs = [write_rows(job.config.out / OUTPUTS_FILE, rows)]
        if measurement.answers:
            outputs.append(
                write_rows(job.config.out / "eval-replies.jsonl", map(asdict, measurement.answers))
            )
        judged = judge.judge(job.default, measurement)
        # More runs would not mend any other gate.
        is_lost = any(not gate.speed for gate in judged.failed)
        runs = [measurement] if is_lost else timed_runs(job, measurement, judge.reference)
        judged = judge.with_speed_of(judged, runs)
        fields, files = judge.write_up(judged, timed=runs)
        job.conclude(ServingResult(**fields), [*outputs, *files])
    judged.enforce()
