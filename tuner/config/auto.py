"""What each `auto` in the config becomes, once the device and the checkpoint are known."""

import copy
import math
import os
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

from servetune.kernels.gemm.tiles import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import URL_KEYS, check_url
from servetune.tuner.config.combinations import check_combinations
from servetune.tuner.config.graph_lists import NAMED_LISTS, default_sizes
from servetune.tuner.config.schema import (
    MAX_BATCH,
    MAX_RANDOM_TOKENS,
    MAX_REQUESTS,
    Config,
    GemmConfig,
    WorkloadConfig,
)
from servetune.tuner.config.validation import validate
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.prompt import Prompt

BACKEND_VARIABLE = "SERVETUNE_GEMM_BACKEND"
BUNDLED_HEADS_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BY_DEVICE: dict[str, dict[str, Any]] = {
    "cpu": {
        "model.dtype": "float32",
        "engine.prefill_graphs": [],
        "workload.requests": 8,
        "workload.concurrency": 6,
        "workload.max_tokens": 32,
        "workload.prompt_tokens": 64,
        "search.trials": 8,
        "search.finalists": 1,
        "search.confirm_repeats": 4,
    },
    "cuda": {
        "model.dtype": "bfloat16",
        "engine.prefill_graphs": [32, *range(64, 513, 64)],
        "workload.requests": 200,
        "workload.concurrency": 32,
        "workload.max_tokens": 512,
        "workload.prompt_tokens": 256,
        "search.trials": 16,
        "search.finalists": 3,
        "search.confirm_repeats": 6,  # even, so that a steady drift cancels
    },
}
_ON_CUDA_BY_WORKLOAD: dict[str, dict[str, Any]] = {
    # Synthetic requests never stop early, and all alike they need fewer to give a steady figure.
    "synthetic": {"workload.requests": 96, "workload.max_tokens": 128},
    "mt_bench": {"workload.requests": 80},
}


def new_run_folder(home: object, command: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{command.replace(' ', '-')}-{secrets.token_hex(2)}"
    return Path(str(home), "runs", name)


def settle(given: Mapping[str, Any], device: str = "cpu", stored_as: Quantization = "none") -> Config:
    """The config that runs. The defaults suit a first check, made before the facts are known."""
    values = copy.deepcopy(dict(given))

    def get(key: str) -> Any:
        section, _, name = key.rpartition(".")
        holder = values.get(section) if section else values
        return holder.get(name) if isinstance(holder, dict) else None

    def fill(key: str, value: Any) -> None:
        section, _, name = key.rpartition(".")
        if get(key) == "auto":
            (values[section] if section else values)[name] = value

    for key in URL_KEYS:
        check_url(key, get(key))
    unnamed = "file" if get("workload.path") else "synthetic" if get("model.random_weights") else "gsm8k"
    fill("workload.name", unnamed)
    fill("model.dtype", _BY_DEVICE[device]["model.dtype"])
    fill("parallel.tp", ep if type(ep := get("parallel.ep")) is int else 1)
    fill("context.tp", get("parallel.tp"))
    if type(ep) is type(tp := get("context.tp")) is int:
        fill("context.ep", math.gcd(ep, tp))
    quantization = get("model.quantization")
    has_goodput = isinstance(limits := get("goodput"), dict) and any(limits.values())
    is_running = bool(get("backend.url"))
    fill("backend.name", "openai" if is_running else "builtin")
    is_default_model = get("model.path") == BUNDLED_HEADS_TARGET
    has_bundled_head = is_default_model and not (get("model.random_weights") or is_running)
    automatic = _BY_DEVICE[device] | {
        "device": device,
        "workload.name": unnamed,
        "draft.name": "eagle3" if get("draft.path") else "gqa" if has_bundled_head else "none",
        "kv.dtype": get("model.dtype"),
        "probes.logit_requests": 0 if get("gates.min_logit_agreement") is None else 32,
        "model.quantization": stored_as,
        "bench.shapes": "minimax_m3_tp1" if is_default_model else "model",
        "bench.quantizations": ["none", stored_as.replace("none", "mxfp8")]
        if quantization == "auto"
        else [quantization],
        "search.objective": "pareto" if is_running else "goodput" if has_goodput else "throughput",
        "search.paddings": [True] if get("backend.name") == "vllm" else [True, False],
        "backend.name": get("backend.name"),
        "parallel.tp": 1,
        "workload.replay": False,
        "workload.warm_up": 2,
        **{f"context.{name}": get(f"parallel.{name}") for name in ("tp", "ep", "attention_dp")},
        # These follow from other keys, so they are filled in once those are known to be good.
        **{key: [] for key in _DERIVED},
    }
    if get("backend.name") != "builtin":  # each run takes a start of the server
        automatic["search.confirm_repeats"] = 4
    if device == "cuda":
        automatic |= _ON_CUDA_BY_WORKLOAD.get(str(get("workload.name")), {})
    unset = {name for name in WorkloadConfig.model_fields if get(f"workload.{name}") == "auto"}
    derived = {key: rule for key, rule in _DERIVED.items() if get(key) == "auto"}
    if isinstance(name := get("graphs.batch_sizes"), str) and name in NAMED_LISTS:
        derived["graphs.batch_sizes"] = lambda c: NAMED_LISTS[name](c.engine.max_batch, c.draft.tokens)
        values["graphs"]["batch_sizes"] = []
    for key, value in automatic.items():
        fill(key, value)
    if type(get("search.study")) is int:  # YAML reads `study: 7` as a number
        values["search"]["study"] = str(get("search.study"))
    config = validate(values, automatic)

    check_combinations(config)
    values["workload"] |= _fitted_workload(config, unset)
    if backend := os.environ.get(BACKEND_VARIABLE):
        choices = get_args(GemmConfig.model_fields["backend"].annotation)
        if backend not in choices:
            raise BadInput(f"{BACKEND_VARIABLE}: {backend!r} is not valid. Use one of {', '.join(choices)}.")
        values["gemm"]["backend"] = backend
    check_combinations(config := validate(values))
    return config.changed({key: rule(config) for key, rule in derived.items()})


def _fitted_workload(config: Config, unset: set[str]) -> dict[str, Any]:
    """The keys in `unset` that follow from the file, or from how requests arrive."""
    workload = config.workload
    if workload.path:
        workload = _fitted_to_file(workload, workload.path, unset)
    elif workload.replay:
        raise BadInput("workload.replay needs a file with arrival times. Add workload.path, or use false.")
    fitted = workload.model_dump()
    if "concurrency" in unset and not workload.is_closed_loop:
        fitted["concurrency"] = workload.requests
    # Other engines compile kernels, and cuBLAS loads them, when a batch of some size first comes.
    if "warm_up" in unset and (config.backend.is_external or config.device == "cuda"):
        fitted["warm_up"] = max(min(fitted["concurrency"], config.engine.max_batch), 2)
    return fitted


def _fitted_to_file(workload: WorkloadConfig, path: Path, unset: set[str]) -> WorkloadConfig:
    """By default every request is sent, at its time and at its whole length."""
    file = read_traffic(path, with_times=workload.replay or "replay" in unset)
    if workload.replay and not file.is_timed:
        raise BadInput(f"workload.replay: {path} has no arrival_s, arrival_ms or timestamp. Use false.")
    prompts = file.prompts if "requests" in unset else file.prompts[: workload.requests]
    if len(prompts) > MAX_REQUESTS:
        raise BadInput(f"workload.requests: {path} holds {len(prompts):,}. Ask for {MAX_REQUESTS} at most.")
    fitted = {
        "replay": file.is_timed,
        "requests": len(prompts),
        "max_tokens": max(prompt.max_tokens or workload.max_tokens for prompt in prompts),
        "prompt_tokens": max(map(_made_up_tokens, prompts)) or workload.prompt_tokens,
    }
    workload = workload.model_copy(update={name: fitted[name] for name in unset & fitted.keys()})
    totals = accumulate(min(_made_up_tokens(prompt), workload.prompt_tokens) for prompt in prompts)
    if most := next((count for count, total in enumerate(totals) if total > MAX_RANDOM_TOKENS), None):
        raise BadInput(
            f"workload.requests: {len(prompts):,} requests of {path} hold over {MAX_RANDOM_TOKENS:,} "
            f"prompt tokens. Ask for at most {most}."
        )
    return workload


def _made_up_tokens(prompt: Prompt) -> int:
    return prompt.content if isinstance(prompt.content, int) else 0


def _max_batches(config: Config) -> list[int]:
    """Half the batch that the workload can reach, and twice the limit if that is what holds it back."""
    limit, clients = config.engine.max_batch, min(config.workload.concurrency, config.workload.requests)
    return [max(min(limit, clients) // 2, 1), max(limit, min(clients, 2 * limit, MAX_BATCH))]


def _prefill_chunks(config: Config) -> list[int]:
    chunk = (config.engine if config.arm.name == "aggregated" else config.context).prefill_chunk
    return [max(chunk // 4, 1), min(4 * chunk, 1 << 16)]


def _concurrencies(config: Config) -> list[int]:
    most = min(config.workload.concurrency, config.workload.requests, MAX_BATCH)
    traces_a_front = config.search.objective == "pareto" and config.workload.is_closed_loop
    return [1 << power for power in range(most.bit_length())] if traces_a_front else []


_DERIVED: dict[str, Callable[[Config], list[int]]] = {
    "graphs.batch_sizes": lambda config: default_sizes(config.engine.max_batch),
    "search.max_batches": _max_batches,
    "search.prefill_chunks": _prefill_chunks,
    "search.concurrencies": _concurrencies,
}
