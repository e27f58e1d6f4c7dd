"""`servetune measure`: one configuration, once."""

import json
from collections.abc import Mapping
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.tuner import run_folder
from servetune.tuner.console import progress_bar, results
from servetune.tuner.job import open_job, succeeded
from servetune.tuner.metrics import derive


def run(given: Mapping[str, Any]) -> None:
    with open_job("measure", given) as job:
        with progress_bar(f"Serving {job.config.workload.requests} requests") as progress:
            measurement = succeeded(job.backend.measure(job.default, progress), "The measurement")
        texts = job.backend.decode([request.output_token_ids for request in measurement.requests])
        rows = (
            {
                "prompt_token_ids": request.prompt_token_ids,
                "output_token_ids": request.output_token_ids,
                "text": texts[index] if texts else None,
            }
            for index, request in enumerate(measurement.requests)
        )
        outputs = run_folder.write(
            job.config.out / "outputs.jsonl", "".join(f"{json.dumps(r)}\n" for r in rows)
        )
        results.print(summary(job.save(derive(measurement), job.serving_sections(measurement), [outputs])))
