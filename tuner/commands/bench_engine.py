"""`servetune bench engine`: the time of a decode step, and the throughput of a mixed workload."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import EngineBenchService, TileService
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.results.benchmarks import EngineBenchResult
from servetune.tuner.trials.timings import EngineSpeed
from servetune.tuner.trials.trial import Loaded, Trial

_PLAN = JobPlan(
    "bench", lambda config: f"bench engine {Path(config.model.path).name}", needs_our_runtime=True
)


def run(invocation: Invocation) -> None:
    given = invocation.given
    if given.as_given("draft.name") == "auto" and not given.as_given("draft.path"):
        given = given.changed({"draft.name": "none"})
    _check(given.provisional)
    with open_job(replace(invocation, given=given), _PLAN, _prepare) as job:
        speeds = {str(name): _measure(job, name) for name in job.config.bench.quantizations}
        sections: dict[str, Any] = {
            field.name: {name: getattr(speed, field.name) for name, speed in speeds.items()}
            for field in fields(EngineSpeed)
        }
        metrics = {name.replace(".", "/"): value for name, value in flatten(sections).items()}
        job.conclude(EngineBenchResult(**job.header(), metrics=metrics, **sections))


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    backend.ask(call_of(EngineBenchService.check, config))
    variants = (config.changed({"model.quantization": each}) for each in config.bench.quantizations)
    return Loaded(
        tuple(gemm for variant in variants for gemm in backend.ask(call_of(TileService.gemms, variant)))
    )


def _measure(job: Job[BuiltinBackend], quantization: Quantization) -> EngineSpeed:
    trial = Trial(job.config.changed({"model.quantization": quantization}), job.given_tiles.tiles)
    with progress_bar(f"model.quantization={quantization}") as progress:
        return succeeded(
            job.backend.attempt(call_of(EngineBenchService.run, trial), progress), "The benchmark"
        )


def _check(config: Config) -> None:
    bench = config.bench
    if config.draft.name != "none" or config.arm.name != "aggregated":
        raise BadInput("`bench engine` times plain decoding in one role. Use draft=none arm=aggregated.")
    most = max(*bench.batches, bench.mixed_concurrency)
    if most > config.engine.max_batch:
        raise BadInput(
            f"engine.max_batch: bench.batches and bench.mixed_concurrency reach {most}. Use that much."
        )
    if bench.decode_outputs[0] >= bench.decode_outputs[1]:
        raise BadInput(
            "bench.decode_outputs: the step is timed by their difference. Use a short, then a long one."
        )
