"""What each `auto` in the config becomes, once the device and the checkpoint are known."""

import copy
import os
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from servetune.runtime.errors import BadInput
from servetune.tuner.config import MAX_BATCH, Config, GemmConfig
from servetune.tuner.prompt_files import read_prompts
from servetune.tuner.spaces.graphs import NAMED_LISTS, default_sizes
from servetune.tuner.urls import URL_KEYS, check_url
from servetune.tuner.validation import validate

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


def settle(given: Mapping[str, Any], device: str = "cpu", stored_mxfp8: bool = False) -> Config:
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
    quantization = get("model.quantization")
    has_goodput = isinstance(limits := get("goodput"), dict) and any(limits.values())
    has_bundled_head = get("model.path") == BUNDLED_HEADS_TARGET and not get("model.random_weights")
    automatic = _BY_DEVICE[device] | {
        "device": device,
        "workload.name": unnamed,
        "draft.name": "eagle3" if get("draft.path") else "gqa" if has_bundled_head else "none",
        "kv.dtype": get("model.dtype"),
        "probes.logit_requests": 0 if get("gates.min_logit_agreement") is None else 32,
        "model.quantization": "mxfp8" if stored_mxfp8 else "none",
        "bench.shapes": "minimax_m3_tp1" if get("model.path") == BUNDLED_HEADS_TARGET else "model",
        "bench.quantizations": ["none", "mxfp8"] if quantization == "auto" else [quantization],
        "search.objective": "goodput" if has_goodput else "throughput",
        # These follow from other keys, so they are filled in once those are known to be good.
        **{key: [] for key in _DERIVED},
    }
    if device == "cuda":
        automatic |= _ON_CUDA_BY_WORKLOAD.get(str(get("workload.name")), {})
    whole_file = get("workload.name") == "file" and get("workload.requests") == "auto"
    uncapped = get("workload.rate") is not None and get("workload.concurrency") == "auto"
    derived = {key: rule for key, rule in _DERIVED.items() if get(key) == "auto"}
    if isinstance(name := get("graphs.batch_sizes"), str) and name in NAMED_LISTS:
        derived["graphs.batch_sizes"] = lambda c: NAMED_LISTS[name](c.engine.max_batch, c.draft.tokens)
        values["graphs"]["batch_sizes"] = []
    for key, value in automatic.items():
        fill(key, value)
    if type(get("search.study")) is int:  # YAML reads `study: 7` as a number
        values["search"]["study"] = str(get("search.study"))
    config = validate(values, automatic)

    _check_combinations(config)
    if whole_file and config.workload.path:
        values["workload"]["requests"] = len(read_prompts(config.workload.path))
    if uncapped:
        values["workload"]["concurrency"] = values["workload"]["requests"]
    if backend := os.environ.get(BACKEND_VARIABLE):
        choices = get_args(GemmConfig.model_fields["backend"].annotation)
        if backend not in choices:
            raise BadInput(f"{BACKEND_VARIABLE}: {backend!r} is not valid. Use one of {', '.join(choices)}.")
        values["gemm"]["backend"] = backend
    config = validate(values)
    return config.changed({key: rule(config) for key, rule in derived.items()})


def _max_batches(config: Config) -> list[int]:
    """Half the batch that the workload can reach, and twice the limit if that is what holds it back."""
    limit, clients = config.engine.max_batch, min(config.workload.concurrency, config.workload.requests)
    return [max(min(limit, clients) // 2, 1), max(limit, min(clients, 2 * limit, MAX_BATCH))]


def _prefill_chunks(config: Config) -> list[int]:
    chunk = (config.engine if config.arm.name == "aggregated" else config.context).prefill_chunk
    return [max(chunk // 4, 1), min(4 * chunk, 1 << 16)]


def _concurrencies(config: Config) -> list[int]:
    most = min(config.workload.concurrency, config.workload.requests, MAX_BATCH)
    traces_a_front = config.search.objective == "pareto" and config.workload.rate is None
    return [1 << power for power in range(most.bit_length())] if traces_a_front else []


_DERIVED: dict[str, Callable[[Config], list[int]]] = {
    "graphs.batch_sizes": lambda config: default_sizes(config.engine.max_batch),
    "search.max_batches": _max_batches,
    "search.prefill_chunks": _prefill_chunks,
    "search.concurrencies": _concurrencies,
}


def _check_combinations(config: Config) -> None:
    """A setting that could have no effect is an error, most of all a gate that could never fail."""
    gates, has_draft = config.gates, config.draft.name != "none"
    if (config.workload.name == "file") != (config.workload.path is not None):
        raise BadInput("workload.path and workload=file go together. Set both, or neither.")
    if (config.draft.name == "eagle3") != (config.draft.path is not None):
        raise BadInput("draft.path and draft=eagle3 go together. Set both, or neither.")
    search, cluster = config.search, config.cluster
    if search.objective == "goodput" and not config.goodput.is_set:
        raise BadInput(
            "search.objective: goodput needs a limit. Set goodput.ttft_ms, .tpot_ms or .latency_ms."
        )
    if search.concurrencies and search.objective != "pareto":
        raise BadInput("search.concurrencies needs search.objective=pareto. Add that, or use [].")
    if config.workload.burstiness != 1 and config.workload.rate is None:
        raise BadInput("workload.burstiness needs workload.rate. Add that, or use 1.")
    if (cluster.workers or cluster.device) and not cluster.address:
        raise BadInput("cluster.workers and cluster.device need cluster.address. Add that, or use null.")
    needs = {
        "min_acceptance_length": (has_draft, "a draft"),
        "min_acceptance_rate": (has_draft, "a draft"),
        "min_gsm8k_accuracy": (config.workload.name == "gsm8k", "workload=gsm8k"),
        "min_choice_accuracy": (config.probes.multiple_choice, "a file at probes.multiple_choice"),
        "min_logit_agreement": (config.probes.logit_requests, "probes.logit_requests above 0"),
        "reference": (has_draft or config.workload.name == "gsm8k", "a draft or workload=gsm8k"),
    }
    for key, (present, what) in needs.items():
        if getattr(gates, key) is not None and not present:
            raise BadInput(f"gates.{key} needs {what}. Add that, or set the gate to null.")
