"""`vllm serve --config`."""

from typing import Any

from packaging.version import Version

from servetune.tuner.exports.deployment import (
    HOST,
    Deployment,
    Export,
    Exporter,
    Program,
    Role,
    release,
    without_unset,
)

_PER_REQUEST_COUNTS = (0, 29, 0)
_SIZES_IN_REQUESTS = (0, 34, 0)
_DRAFTS_AS_SCHEDULED = _NGRAMS_ON_THE_GPU = (0, 36, 0)
_ONLY_SWITCHED_ON = (
    *("disable-log-stats", "aggregate-engine-logging", "headless", "grpc"),
    "data-parallel-multi-port-external-lb",
)
_KV_ROLES = {"context": "kv_producer", "generation": "kv_consumer"}
_GRAPH_MODES = {
    (True, True): "FULL_AND_PIECEWISE",
    (True, False): "FULL_DECODE_ONLY",
    (False, True): "PIECEWISE",
    (False, False): "NONE",
}


def _export(deployment: Deployment, version: Version) -> Export:
    config = deployment.config
    caveats = ["kv.memory_fraction: gpu-memory-utilization is a share of all memory, the weights' included."]
    caveats.append("max-model-len: vLLM shortens the model's context to what its KV pool holds, if need be.")
    if config.graphs.batch_sizes and not config.graphs.padding:
        caveats.append("graphs.padding=false: vLLM always pads a batch up to the next size.")
    if deployment.head and config.draft.tokens > 1 and release(version) >= _SIZES_IN_REQUESTS:
        caveats.append(
            "graphs.batch_sizes: the head's one-token steps keep vLLM's own sizes, 1 and 2 among them."
        )
    if deployment.draft_ranges and release(version) < _DRAFTS_AS_SCHEDULED:
        caveats.append(
            f"draft.schedule: vLLM {version} may run such steps in piecewise graphs only."
            if deployment.looks_up_ngrams
            else f"draft.schedule: vLLM {version} verifies as scheduled, but always drafts the most."
        )
    programs = [
        Program(
            role.name,
            _settings(deployment, role, version, caveats),
            ("vllm", "serve"),
            ("--config", "{config}"),
            role.ranks.tp,
            # Two roles on one host would meet on NIXL's default port.
            {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(5600 + 100 * index)} if role.name in _KV_ROLES else {},
        )
        for index, role in enumerate(deployment.roles)
    ]
    if len(programs) > 1:
        caveats.append("The roles need the nixl package, and a prefill/decode proxy. vLLM's wheel has none.")
    return Export(programs, caveats)


def _settings(deployment: Deployment, role: Role, version: Version, caveats: list[str]) -> dict[str, Any]:
    config, ranks = deployment.config, role.ranks
    # NIXL needs one block size on both sides, and FlashAttention a multiple of 16.
    block = deployment.page_size if deployment.page_size % 16 == 0 else 16
    if block != role.page_size:
        caveats.append(f"A page of {role.page_size} tokens: vLLM's blocks hold {block}.")
    if ranks.ep not in (1, ranks.tp):
        caveats.append(f"ep={ranks.ep}: vLLM spreads experts over all {ranks.tp} ranks, or over none.")
    return without_unset(
        {
            "model": config.model.path,
            "revision": config.model.revision,
            "tokenizer-revision": config.model.revision,
            "host": HOST,
            "port": role.port,
            "dtype": deployment.dtype,
            "quantization": deployment.quantizes_on_load,
            "tensor-parallel-size": 1 if ranks.attention_dp else ranks.tp,
            "data-parallel-size": ranks.tp if ranks.attention_dp else None,
            "enable-expert-parallel": ranks.ep > 1,
            "max-model-len": -1,  # or it would not start with a pool that holds less than a full context
            "max-num-seqs": role.max_batch,
            "max-num-batched-tokens": deployment.step_tokens(role),
            "enable-chunked-prefill": True,
            "enable-prefix-caching": config.kv.prefix_cache,
            "no-enable-prefix-caching": not config.kv.prefix_cache,
            "enable-prompt-tokens-details": config.kv.prefix_cache,  # which tells a request's cached tokens
            "generation-config": "vllm",  # or the checkpoint's top_k and penalties would apply
            "kv-cache-dtype": deployment.kv_dtype,
            "block-size": block,
            "gpu-memory-utilization": config.kv.memory_fraction,
            # vLLM keeps one block for padding.
            "num-gpu-blocks-override": role.pages and -(-role.pages * role.page_size // block) + 1,
            "compilation-config": _graphs(role, 1 + config.draft.tokens, version, caveats),
            "speculative-config": _drafting(deployment, version),
            "per-request-spec-decode-metrics": "summary"
            if deployment.speculates and release(version) >= _PER_REQUEST_COUNTS
            else None,
            "kv-transfer-config": {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role.name]}
            if role.name in _KV_ROLES
            else None,
        }
    )


def _drafting(deployment: Deployment, version: Version) -> dict[str, Any] | None:
    draft, head, ranges = deployment.config.draft, deployment.head, deployment.draft_ranges
    lengths = {
        "num_speculative_tokens": draft.tokens,
        "num_speculative_tokens_per_batch_size": list(map(list, ranges)) or None,
    }
    if head:
        return without_unset({"method": "eagle3", "model": head.path, **lengths, "revision": head.revision})
    if not deployment.looks_up_ngrams:
        return None
    # The older `ngram` cannot overlap its steps, but the older `ngram_gpu` dies on a schedule.
    method = "ngram" if ranges or release(version) >= _NGRAMS_ON_THE_GPU else "ngram_gpu"
    matches = {"prompt_lookup_min": draft.min_match, "prompt_lookup_max": draft.max_match}
    return without_unset({"method": method, **lengths, **matches})


def _why_no_schedule(deployment: Deployment, version: Version) -> str | None:
    ranks = deployment.config.parallel
    return "vLLM drops it under data parallelism" if ranks.attention_dp and ranks.tp > 1 else None


def _graphs(role: Role, width: int, version: Version, caveats: list[str]) -> dict[str, Any]:
    """`width` is the tokens of one request in a decode step."""
    most = role.prefill_chunk + role.max_batch * width
    prefill = [tokens for tokens in role.prefill_graphs if tokens <= most]
    graphs: dict[str, Any] = {"cudagraph_mode": _GRAPH_MODES[bool(role.graph_sizes), bool(prefill)]}
    if not (role.graph_sizes or prefill):
        return graphs
    if release(version) >= _SIZES_IN_REQUESTS:
        return graphs | {
            "decode_cudagraph_capture_request_sizes": list(role.graph_sizes),
            "prefill_cudagraph_capture_token_sizes": prefill,
        }
    # One list of token counts serves both kinds, and any count that a decode batch can reach becomes a
    # decode graph. vLLM rounds each count up to whole requests.
    reach = role.max_batch * width if role.graph_sizes else 0
    if shared := [tokens for tokens in prefill if tokens <= reach]:
        caveats.append(f"engine.prefill_graphs: {shared} are left out, as they would add decode sizes too.")
    whole = {min(-(-tokens // width), most // width) * width for tokens in prefill if tokens > reach}
    return graphs | {"cudagraph_capture_sizes": sorted({size * width for size in role.graph_sizes} | whole)}


def _switch_off(flag: str) -> list[str]:
    name = flag.replace("_", "-")
    return (
        [] if name in _ONLY_SWITCHED_ON else [f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}"]
    )


VLLM = Exporter(
    *("vllm", "vLLM", "vllm", Version("0.26.0"), Version("0.36.0"), _export, ("--load-format", "dummy")),
    variable_prefixes=("VLLM_", "SERVETUNE_VLLM_GEMM", "SERVETUNE_VLLM_TILES"),
    stock_settings={
        **dict.fromkeys(("model", "revision", "tokenizer-revision", "host", "port", "quantization")),
        **dict.fromkeys(("data-parallel-size", "enable-expert-parallel")),
        **dict.fromkeys(("speculative-config", "per-request-spec-decode-metrics")),
        **dict.fromkeys(("enable-prefix-caching", "enable-prompt-tokens-details")),
        **{"dtype": "bfloat16", "kv-cache-dtype": "bfloat16", "tensor-parallel-size": 1},
    },
    switch_off=_switch_off,
    why_no_schedule=_why_no_schedule,
)
