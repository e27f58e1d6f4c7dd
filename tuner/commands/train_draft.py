"""`servetune train-draft`: EAGLE3 heads for a target, from its own answers."""

from collections.abc import Mapping
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.tuner.analysis.metrics import Metrics
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, results
from servetune.tuner.jobs.job import succeeded
from servetune.tuner.jobs.start import open_job


def run(given: Mapping[str, Any]) -> None:
    with open_job("train-draft", given, BuiltinBackend.prepare_training) as job:
        if job.environment.gpu is None and job.config.train.max_prompts is None:
            job.note("Without a GPU, training on every prompt can take days. train.max_prompts limits it.")
        with progress_bar("The target's answers") as progress:
            data = succeeded(job.backend.generate_answers(progress), "Generating answers")
        with progress_bar("Training") as progress:
            heads = succeeded(job.backend.train_heads(progress), "Training")
        metrics: Metrics = {
            f"training_top1/kv{head['kv_heads']}/step{step}": share
            for head in heads
            for step, share in enumerate(head["training_top1_by_step"], 1)
        }
        results.print(summary(job.save(metrics | data, {"heads": heads}, [])))
