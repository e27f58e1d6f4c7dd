"""`servetune measure`: one configuration, once."""

import json
from collections.abc import Mapping
from typing import Any

from servetune.tuner.base.console import progress_bar
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.job import succeeded
from servetune.tuner.jobs.judge import open_judged_job


def run(given: Mapping[str, Any]) -> None:
    with open_judged_job("measure", given) as (job, judge):
        with progress_bar(f"Serving {job.config.workload.name}") as progress:
            measurement = succeeded(job.backend.measure(job.default, progress), "The measurement")
        job.heed(measurement)
        rows = (
            {
                "prompt_token_ids": request.prompt_token_ids,
                "output_token_ids": None if request.unnamed_tokens else request.output_token_ids,
                "text": text,
                **({"failure": request.failure} if request.failure else {}),
            }
            for request, text in zip(measurement.requests, job.backend.texts(measurement), strict=True)
        )
        outputs = run_folder.write(
            job.config.out / "outputs.jsonl", "".join(f"{json.dumps(r)}\n" for r in rows)
        )
        judged = judge.judge(job.default, measurement)
        judge.conclude(judged, {}, [outputs])
    judged.enforce()
