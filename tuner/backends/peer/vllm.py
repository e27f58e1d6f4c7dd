"""Starts vLLM on the model of a `bench engine` run, and has it run the same cases."""

import json
import os
import sys
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from servetune.runtime.weights.stored_config import preset_of
from servetune.tuner.backends.servers.server_log import cause_in
from servetune.tuner.base.secrets import masked
from servetune.tuner.config.bench_cases import Pass
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.dialogue import Dialogue
from servetune.tuner.processes.worker import Worker, WorkerFault
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.trial import Progress

_MARK = "servetune-answer:"
_STOCK_TOKEN_BUDGET = 8192  # of its server on an H100; a smaller chunk of ours must not slow it down


@dataclass(frozen=True)
class PeerSpeed:
    version: str
    figures: dict[str, float]  # by case


def why_not_comparable(config: Config, stored_as: str) -> str | None:
    wanted = config.model.quantization
    converts = wanted in ("fp8", "mxfp8") and stored_as == "none"
    reasons = {
        f"it cannot turn this checkpoint into model.quantization={wanted}": wanted != stored_as
        and not converts,
        "it has no model.layers": config.model.layers,
        "it is compared under tensor parallelism alone": config.parallel.ep > 1
        or config.parallel.attention_dp,
        "it would not run on the cluster's GPU": config.cluster.address,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def time_vllm(config: Config, stored_as: str, log: Path, progress: Progress) -> PeerSpeed | Failure:
    script = str(Path(__file__).with_name("in_vllm.py"))
    python = str(Path(config.bench.vllm_python or sys.executable).expanduser())
    command = [python, "-P", script, _MARK, json.dumps(_settings(config, stored_as))]
    environment = {"DO_NOT_TRACK": "1", **os.environ}
    if config.model.random_weights:  # its dummy weights would send every token to the same experts
        environment["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    with closing(Worker(config.kernel_cache, Dialogue.__module__, "vLLM's keeper")) as keeper:

        def seconds(wanted: Pass) -> float:
            answer = keeper.call(call_of(Dialogue.ask, json.dumps(asdict(wanted))), config.worker.timeout_s)
            if answer is None:
                raise RuntimeError("it ended in the middle of a pass")
            return float(answer)

        try:
            start = call_of(Dialogue.start, command, environment, _MARK)
            printed, version = keeper.call(start, config.backend.start_timeout_s)
            log.write_text(masked(printed), encoding="utf-8")
            if version is None:
                return Failure(f"it did not start ({cause_in(log)}). See {log}")
            cases, figures = config.bench_cases, dict[str, float]()
            for name, case in cases.items():
                progress(len(figures) / len(cases))
                figures[name] = case.figure(seconds)
        except (WorkerFault, RuntimeError) as fault:
            return Failure(str(fault))
    return PeerSpeed(version.strip(), figures)


def _settings(config: Config, stored_as: str) -> dict[str, Any]:
    """All else keeps vLLM's own default, its graph list too."""
    model, passes = config.model, [case.timed for case in config.bench_cases.values()]
    preset = preset_of(model.path) if model.random_weights else None
    return {
        # The same folder every time, since its path is part of the key of vLLM's compile cache.
        "model": str(config.kernel_cache.with_name("shapes") / model.path) if preset else model.path,
        "preset": preset,
        "revision": model.revision,
        "dtype": model.dtype,
        "quantization": None if model.quantization == stored_as else model.quantization,
        "load_format": "dummy" if model.random_weights else "auto",
        "kv_cache_dtype": "fp8_e4m3" if config.kv.dtype == "fp8" else "auto",
        "tensor_parallel_size": config.parallel.tp,
        "enable_prefix_caching": config.kv.prefix_cache,
        "gpu_memory_utilization": config.kv.memory_fraction,
        "max_model_len": max(each.prompt + each.output for each in passes),
        "max_num_seqs": config.engine.max_batch,
        "max_num_batched_tokens": max(config.engine.prefill_chunk, _STOCK_TOKEN_BUDGET),
        "skip_tokenizer_init": True,
    }
