"""`servetune bench engine`: the times of decode steps and the throughput of workloads, beside vLLM's."""

import shutil
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.peer.vllm import PeerSpeed, time_vllm, why_not_comparable
from servetune.tuner.base.console import progress_bar
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import EngineBenchService, TileService
from servetune.tuner.trials.failure import Failure, succeeded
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
        peers = _time_vllm(job) if job.config.bench.vllm else {}
        if peers:
            sections["vllm_by_case"] = {name: peer.figures for name, peer in peers.items()}
        metrics = {name.replace(".", "/"): value for name, value in flatten(sections).items()}
        version = next((peer.version for peer in peers.values()), None)
        job.conclude(EngineBenchResult(**job.header(), metrics=metrics, vllm_version=version, **sections))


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


def _time_vllm(job: Job[BuiltinBackend]) -> dict[str, PeerSpeed]:
    """By quantisation. Our own figures stand whatever becomes of vLLM."""
    stored_as, peers = job.backend.checkpoint(job.config.model).stored_as, {}
    job.backend.unload()
    for quantization in job.config.bench.quantizations:
        config = job.config.changed({"model.quantization": quantization})
        if reason := why_not_comparable(config, stored_as):
            job.warn("no_effect", f"vLLM is left out with model.quantization={quantization}: {reason}.")
            continue
        with progress_bar(f"vLLM, model.quantization={quantization}") as progress:
            outcome = time_vllm(config, stored_as, config.out / f"vllm-{quantization}.log", progress)
        if isinstance(outcome, Failure):
            job.warn(
                "run_failed", f"vLLM is left out with model.quantization={quantization}: {outcome.reason}"
            )
        else:
            peers[str(quantization)] = outcome
    return peers


def _check(config: Config) -> None:
    bench = config.bench
    if config.draft.name != "none" or config.arm.name != "aggregated":
        raise BadInput("`bench engine` times plain decoding in one role. Use draft=none arm=aggregated.")
    most = max(case.timed.clients for case in config.bench_cases.values())
    if most > config.engine.max_batch:
        raise BadInput(
            f"engine.max_batch: bench.batches, bench.mixed_concurrency and bench.presets reach {most}. "
            "Use that much."
        )
    if bench.vllm_python and not bench.vllm:
        raise BadInput("bench.vllm_python has no effect with bench.vllm=false. Leave one of them out.")
    if bench.vllm_python and not shutil.which(Path(bench.vllm_python).expanduser()):
        raise BadInput(
            f"bench.vllm_python: {bench.vllm_python} is no program. Name the Python of vLLM's environment."
        )
    if bench.vllm and not (bench.vllm_python or find_spec("vllm")):
        raise BadInput("bench.vllm: vLLM is not installed here. Name its Python in bench.vllm_python.")
    if bench.decode_outputs[0] >= bench.decode_outputs[1]:
        raise BadInput(
            "bench.decode_outputs: the step is timed by their difference. Use a short, then a long one."
        )
