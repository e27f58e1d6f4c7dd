"""`servetune train-draft`: EAGLE3 heads for a target, from its own answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.base.identity import identity
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TrainingService
from servetune.tuner.search.head_contest import on_held_out
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.benchmarks import HeldOutDraft, TrainedHead, TrainingResult
from servetune.tuner.trials.trial import Loaded

_PLAN = JobPlan("train", lambda config: f"train-draft {Path(config.model.path).name}", needs_our_runtime=True)


def run(invocation: Invocation) -> None:
    job: Job[BuiltinBackend]
    with open_job(invocation, _PLAN, _prepare) as job, _checkpoints(job) as folder:
        config, backend = job.config, job.backend
        if job.environment.gpu is None and config.train.max_prompts is None:
            job.note("Without a GPU, training on every prompt can take days. train.max_prompts limits it.")
        with progress_bar("The target's answers") as progress:
            answering = call_of(TrainingService.generate_answers, config, folder)
            counts = succeeded(backend.attempt(answering, progress), "Generating answers")
        resumed_at = _train(job, folder)
        heads = succeeded(backend.attempt(call_of(TrainingService.save_heads, config, folder)), "Saving")
        held_out = _held_out(job, folder, heads)
        metrics: Metrics = {
            f"training_top1/kv{head.kv_heads}/step{step}": share
            for head in heads
            for step, share in enumerate(head.training_top1_by_step, 1)
        }
        for draft in held_out:
            if draft.acceptance and (draft.is_trained or draft is held_out[0]):
                name = draft.name if draft.is_trained else "before"
                metrics[f"held_out_acceptance_length/{name}"] = draft.acceptance.length
        heads, files = backend.ask(call_of(TrainingService.copy_out, config, folder, heads))
        result = TrainingResult(
            **job.header(),
            metrics={**metrics, **counts},
            heads=heads,
            held_out=held_out,
            resumed_at_step=resumed_at or None,
        )
        job.conclude(result, [file for file in files if file.exists()])  # not those on a Ray node


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    return backend.set_up(call_of(TrainingService.prepare, config))


@contextmanager
def _checkpoints(job: Job[BuiltinBackend]) -> Iterator[Path]:
    """The folder of this very training. It lasts until the training's result is written."""
    config = job.config
    settings = config.train.model_dump(exclude={"prompts", "timeout_s", "checkpoint_s"})
    name = identity([config.model.model_dump(), settings, config.seed, job.loaded.prompts_digest])
    folder = config.home / "training" / name
    with job.database.lock(f"training-{name}") as is_free:
        if not is_free:
            raise BadInput(
                "The same training is running in another process. Wait for it, or change the seed."
            )
        if job.backend.ask(call_of(TrainingService.open_folder, folder)):
            say(f"Resuming the training in {folder}. What it has saved is not done again.")
        yield folder
        job.backend.ask(call_of(TrainingService.remove_folder, folder))


def _train(job: Job[BuiltinBackend], folder: Path) -> int:
    """Returns the step that it went on from."""
    call, resumed_at = call_of(TrainingService.train, job.config, folder), None
    with progress_bar("Training") as progress:
        while True:
            stretch = succeeded(job.backend.attempt(call, progress), "Training")
            resumed_at = stretch.first_step if resumed_at is None else resumed_at
            if stretch.losses:
                losses = ", ".join(f"{loss:.3f}" for loss in stretch.losses)
                say(f"Saved step {stretch.last_step:,}, {stretch.done:.0%} of the training. Loss: {losses}.")
            if stretch.done >= 1:
                return resumed_at


def _held_out(job: Job[BuiltinBackend], folder: Path, heads: list[TrainedHead]) -> list[HeldOutDraft]:
    prompts, count = job.backend.ask(call_of(TrainingService.write_held_out, job.config, folder))
    if not count:
        job.note("No prompt is held out, so acceptance is not measured. Give more, or raise train.holdout.")
        return []
    job.backend.unload()  # the training's memory
    paths = {Path(head.path).name: Path(head.path) for head in heads}
    return on_held_out(job, prompts, count, paths)
