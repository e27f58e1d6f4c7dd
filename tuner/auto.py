"""What each `auto` in the config becomes, once the device and the checkpoint are known."""

import copy
import os
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from servetune.runtime.errors import BadInput
from servetune.tuner.config import MAX_BATCH, Config, GemmConfig, validate
from servetune.tuner.prompt_files import read_prompts
from servetune.tuner.spaces.graphs import default_sizes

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
        "search.trials": 6,
        "search.confirm_repeats": 4,
    },
    "cuda": {
        "model.dtype": "bfloat16",
        "engine.prefill_graphs": [32, *range(64, 513, 64)],
        "workload.requests": 200,
        "workload.concurrency": 32,
        "workload.max_tokens": 512,
        "workload.prompt_tokens": 256,
        "search.trials": 10,
        "search.confirm_repeats": 5,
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

    unnamed = "file" if get("workload.path") else "synthetic" if get("model.random_weights") else "gsm8k"
    fill("workload.name", unnamed)
    fill("model.dtype", _BY_DEVICE[device]["model.dtype"])
    max_batch, quantization = get("engine.max_batch"), get("model.quantization")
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
        # A bad max_batch is reported under its own name below.
        "graphs.batch_sizes": default_sizes(int(max_batch) if max_batch in range(1, MAX_BATCH + 1) else 1),
    }
    if device == "cuda":
        automatic |= _ON_CUDA_BY_WORKLOAD.get(str(get("workload.name")), {})
    whole_file = get("workload.name") == "file" and get("workload.requests") == "auto"
    for key, value in automatic.items():
        fill(key, value)
    config = validate(values, automatic)

    _check_combinations(config)
    if whole_file and config.workload.path:
        values["workload"]["requests"] = len(read_prompts(config.workload.path))
    if backend := os.environ.get(BACKEND_VARIABLE):
        choices = get_args(GemmConfig.model_fields["backend"].annotation)
        if backend not in choices:
            raise BadInput(f"{BACKEND_VARIABLE}: {backend!r} is not valid. Use one of {', '.join(choices)}.")
        values["gemm"]["backend"] = backend
    return validate(values)


def _check_combinations(config: Config) -> None:
    """A setting that could have no effect is an error, most of all a gate that could never fail."""
    gates, has_draft = config.gates, config.draft.name != "none"
    if (config.workload.name == "file") != (config.workload.path is not None):
        raise BadInput("workload.path and workload=file go together. Set both, or neither.")
    if (config.draft.name == "eagle3") != (config.draft.path is not None):
        raise BadInput("draft.path and draft=eagle3 go together. Set both, or neither.")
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
