"""`servetune bench engine`: the time of a decode step, and the throughput of a mixed workload."""

from collections.abc import Mapping
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, results
from servetune.tuner.config import auto
from servetune.tuner.config.schema import Config, flatten
from servetune.tuner.jobs.job import succeeded
from servetune.tuner.jobs.start import open_job
from servetune.tuner.trials.trial import Trial


def run(given: Mapping[str, Any]) -> None:
    if given["draft"]["name"] == "auto" and not given["draft"]["path"]:
        given = {**given, "draft": given["draft"] | {"name": "none"}}
    _check(auto.settle(given))
    with open_job("bench engine", given, _prepare) as job:
        speeds = {}
        for quantization in job.config.bench.quantizations:
            trial = Trial(job.config.changed({"model.quantization": quantization}), job.given.tiles)
            with progress_bar(f"model.quantization={quantization}") as progress:
                speeds[quantization] = succeeded(job.backend.bench_engine(trial, progress), "The benchmark")
        sections = {
            name: {quantization: getattr(speed, name) for quantization, speed in speeds.items()}
            for name in ("decode_ms", "mixed_tok_s", "weight_bytes", "ready_s")
        }
        metrics = {name.replace(".", "/"): value for name, value in flatten(sections).items()}
        results.print(summary(job.save(metrics, sections, [])))


def _check(config: Config) -> None:
    bench = config.bench
    if config.draft.name != "none" or config.arm.name != "aggregated":
        raise BadInput("`bench engine` times plain decoding in one role. Use draft=none arm=aggregated.")
    if (most := max(*bench.batches, bench.mixed_concurrency)) > config.engine.max_batch:
        raise BadInput(
            f"engine.max_batch: bench.batches and bench.mixed_concurrency reach {most}. Use that much."
        )
    if bench.decode_outputs[0] >= bench.decode_outputs[1]:
        raise BadInput(
            "bench.decode_outputs: the step is timed by their difference. Use a short, then a long one."
        )


def _prepare(backend: BuiltinBackend, config: Config) -> Loaded:
    backend.check_engine_bench(config)
    variants = (config.changed({"model.quantization": each}) for each in config.bench.quantizations)
    return Loaded(tuple(gemm for variant in variants for gemm in backend.gemms(variant)))
