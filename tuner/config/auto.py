"""What each `auto` in the config becomes, once the device and the checkpoint are known."""

import copy
import math
import os
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec
from typing import Any, get_args

from servetune.kernels.gemm.tiles import GemmBackend
from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import URL_KEYS, check_url
from servetune.tuner.config.capabilities import Capabilities, Offered
from servetune.tuner.config.combinations import check_combinations
from servetune.tuner.config.graph_lists import NAMED_LISTS, default_sizes
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE, MAX_BATCH
from servetune.tuner.config.space import first_trials, leaves_of
from servetune.tuner.config.tree import Tree
from servetune.tuner.config.validation import check_choice, validate
from servetune.tuner.traffic.fitting import fitted_to_file
from servetune.tuner.traffic.settings import MAX_REQUESTS, WorkloadConfig

BUNDLED_HEADS_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FEWEST_LAPS = 8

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
        "capacity.max_requests": 600,
        "capacity.trial_requests": 40,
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
        "capacity.max_requests": 10_000,
        "capacity.trial_requests": 1000,
    },
}
_ON_CUDA_BY_WORKLOAD: dict[str, dict[str, Any]] = {
    # Synthetic requests never stop early, and all alike they need fewer to give a steady figure.
    "synthetic": {"workload.requests": 96, "workload.max_tokens": 128},
    "mt_bench": {"workload.requests": 80},
}


def settle(given: Mapping[str, Any], offered: Offered, device: str, stored_as: str) -> Config:
    tree = Tree(copy.deepcopy(dict(given)))
    for key in URL_KEYS:
        check_url(key, tree.get(key))
    capabilities = _choose_backend(tree, offered)
    unset = {name for name in WorkloadConfig.model_fields if tree.is_auto(f"workload.{name}")}
    derived: dict[str, Callable[[Config], object]] = {
        key: rule for key, rule in _DERIVED.items() if tree.is_auto(key)
    }
    if tree.is_auto("capacity.max_requests"):
        derived["capacity.max_requests"] = _capacity_budget
    graph_list = tree.get("graphs.batch_sizes")
    if isinstance(graph_list, str) and graph_list in NAMED_LISTS:
        derived["graphs.batch_sizes"] = lambda c: NAMED_LISTS[graph_list](c.engine.max_batch, c.draft.tokens)
        tree.set("graphs.batch_sizes", [])
    automatic = _fill(tree, capabilities, device, stored_as)
    if type(tree.get("search.study")) is int:  # YAML reads `study: 7` as a number
        tree.set("search.study", str(tree.get("search.study")))
    config = validate(tree.values, automatic)
    if config.draft.name != "none" and not config.draft.tokens:  # a sweep over lengths holds its baseline
        tree.values["draft"] |= {"name": "none", "path": None, "revision": None, "schedule": None}
        config = validate(tree.values)
    check_combinations(config, capabilities)

    tree.values["workload"] |= _fitted_workload(config, capabilities, unset)
    if gemm_backend := os.environ.get(BACKEND_VARIABLE):
        check_choice(BACKEND_VARIABLE, gemm_backend, get_args(GemmBackend))
        tree.set("gemm.backend", gemm_backend)
    config = validate(tree.values)
    check_combinations(config, capabilities)
    return config.changed({key: rule(config) for key, rule in derived.items()})


def _choose_backend(tree: Tree, offered: Offered) -> Capabilities:
    has_url = bool(tree.get("backend.url"))
    tree.fill("backend.name", "openai" if has_url else "builtin")
    name, target = tree.get("backend.name"), tree.get("export.target")
    if name is not None:  # validation says what is missing
        check_choice("backend.name", name, offered.backends, takes_auto=True)
    if target is not None:
        check_choice("export.target", target, offered.export_targets)
    return offered.backends[name or "builtin"](has_url)


def _fill(tree: Tree, capabilities: Capabilities, device: str, stored_as: str) -> Collection[str]:
    """Replaces each `auto`, and returns the keys that take it."""
    random_weights, ep = tree.get("model.random_weights"), tree.get("parallel.ep")
    workload = "file" if tree.get("workload.path") else "synthetic" if random_weights else "gsm8k"
    # Other keys follow these.
    tree.fill("workload.name", workload)
    tree.fill("model.dtype", _BY_DEVICE[device]["model.dtype"])
    tree.fill("parallel.tp", ep if type(ep) is int else 1)
    tree.fill("context.tp", tree.get("parallel.tp"))
    if type(ep) is type(tree.get("context.tp")) is int:
        tree.fill("context.ep", math.gcd(ep, tree.get("context.tp")))

    quantization, goodput = tree.get("model.quantization"), tree.get("goodput")
    is_default_model = tree.get("model.path") == BUNDLED_HEADS_TARGET
    takes_our_settings = capabilities.serves_the_config and tree.get("backend.base") != "stock"
    has_bundled_head = is_default_model and not random_weights and takes_our_settings
    if quantization not in ("auto", None):  # only `auto` may become a format that our runtime lacks
        check_choice("model.quantization", quantization, get_args(Quantization), takes_auto=True)
    quantized = stored_as if stored_as in ("fp8", "nvfp4") else "mxfp8"
    automatic: dict[str, Any] = _BY_DEVICE[device] | {
        "device": device,
        "draft.name": "eagle3" if tree.get("draft.path") else "gqa" if has_bundled_head else "none",
        "kv.dtype": tree.get("model.dtype"),
        "kv.prefix_cache": False,  # `serve` may have chosen otherwise
        "probes.logit_requests": 0 if tree.get("gates.min_logit_agreement") is None else 32,
        "model.quantization": stored_as,
        "bench.shapes": "minimax_m3_tp1" if is_default_model else "model",
        "bench.quantizations": ["none", quantized] if quantization == "auto" else [quantization],
        "bench.vllm": bool(tree.get("bench.vllm_python")) or (device == "cuda" and bool(find_spec("vllm"))),
        "search.objective": "goodput"
        if isinstance(goodput, dict) and any(goodput.values())
        else "throughput",
        "search.paddings": [True, False],
        "search.where": "shortlist" if tree.get("format") == 1 and capabilities.shortlisted_on else "engine",
        "search.live": True,
        "backend.base": "export",  # `tune` may have chosen otherwise
        "workload.replay": False,
        "workload.row_sampling": tree.get("format") != 1,
        "workload.hash_ids": _may_cache_prefixes(tree),
        "workload.warm_up": 2,
        **{f"context.{name}": tree.get(f"parallel.{name}") for name in ("tp", "ep", "attention_dp")},
        # These follow from other keys, so they are filled in once those are known to be good.
        **{key: [] for key in _DERIVED},
        **capabilities.auto_values,
    }
    if device == "cuda":
        automatic |= _ON_CUDA_BY_WORKLOAD.get(str(tree.get("workload.name")), {})
    if isinstance(space := tree.get("search.space"), dict):
        automatic["search.trials"] += first_trials(list(leaves_of(space)))
    for key, value in automatic.items():
        tree.fill(key, value)
    return {*automatic, "workload.name", "parallel.tp", "backend.name"}


def _may_cache_prefixes(tree: Tree) -> bool:
    """The trials and the sides that turn the cache on and off must all send the same prompts."""
    key = "kv.prefix_cache"
    choices = tree.get(f"search.space.{key}")
    is_searched = isinstance(choices, list | tuple) and True in choices
    return tree.get(key) is True or is_searched or tree.get("compare.key") == key


def _fitted_workload(config: Config, capabilities: Capabilities, unset: set[str]) -> dict[str, Any]:
    """The keys in `unset` that follow from the file, or from how requests arrive."""
    workload = config.workload
    workload.check_prefixes()
    if workload.path:
        workload = fitted_to_file(workload, workload.path, unset)
    elif workload.replay:
        raise BadInput("workload.replay needs a file with arrival times. Add workload.path, or use false.")
    fitted = workload.model_dump()
    if "concurrency" in unset and not workload.is_closed_loop:
        fitted["concurrency"] = workload.requests
    # cuBLAS too loads a kernel when a batch of some size first comes.
    if "warm_up" in unset and (capabilities.compiles_while_serving or config.device == "cuda"):
        at_once = MAX_BATCH if config.seeks_capacity else fitted["concurrency"]
        fitted["warm_up"] = max(min(at_once, config.engine.max_batch), 2)
    return fitted


def _capacity_budget(config: Config) -> int:
    """A trace is sent whole at each rate."""
    laps = _FEWEST_LAPS * config.workload.requests if config.workload.replay else 0
    return min(max(config.capacity.max_requests, laps), MAX_REQUESTS)


def _max_batches(config: Config) -> list[int]:
    """Half the batch that the workload can reach, and twice the limit if that is what holds it back."""
    limit, clients = config.engine.max_batch, config.most_in_flight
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
