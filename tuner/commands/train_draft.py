"""`servetune train-draft`: EAGLE3 heads for a target, from its own answers."""

from pathlib import Path

from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TrainingService
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.benchmarks import TrainingResult
from servetune.tuner.trials.trial import Loaded

_PLAN = JobPlan("train", lambda config: f"train-draft {Path(config.model.path).name}", needs_our_runtime=True)


def run(invocation: Invocation) -> None:
    job: Job[BuiltinBackend]
    with open_job(invocation, _PLAN, _prepare) as job:
        config, backend = job.config, job.backend
        if job.environment.gpu is None and config.train.max_prompts is None:
            job.note("Without a GPU, training on every prompt can take days. train.max_prompts limits it.")
        with progress_bar("The target's answers") as progress:
            answering = call_of(TrainingService.generate_answers, config)
            counts = succeeded(backend.attempt(answering, progress), "Generating answers")
        with progress_bar("Training") as progress:
            heads = succeeded(backend.attempt(call_of(TrainingService.train, config), progress), "Training")
        metrics: Metrics = {
            f"training_top1/kv{head.kv_heads}/step{step}": share
            for head in heads
            for step, share in enumerate(head.training_top1_by_step, 1)
        }
        job.conclude(TrainingResult(**job.header(), metrics={**metrics, **counts}, heads=heads))


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    return Loaded(notes=backend.set_up(call_of(TrainingService.prepare, config)))
