"""`servetune measure`: one configuration, once."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from servetune.tuner.base.console import progress_bar
from servetune.tuner.base.files import write
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.judge import open_judged_job
from servetune.tuner.jobs.start import JobPlan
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
        outputs = [_write_rows(job.config.out / "outputs.jsonl", rows)]
        if measurement.answers:
            outputs.append(
                _write_rows(job.config.out / "eval-replies.jsonl", map(asdict, measurement.answers))
            )
        judged = judge.judge(job.default, measurement)
        fields, files = judge.write_up(judged)
        job.conclude(ServingResult(**fields), [*outputs, *files])
    judged.enforce()


def _write_rows(file: Path, rows: Iterable[object]) -> Path:
    return write(file, "".join(f"{json.dumps(row)}\n" for row in rows))
