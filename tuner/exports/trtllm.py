"""`trtllm-serve MODEL --config`. It refuses a key that it does not know."""

from typing import Any

from packaging.version import Version

from servetune.runtime.base.errors import BadInput
from servetune.tuner.exports.deployment import HOST, Deployment, Export, Exporter, Program, Role, release

_EAGLE3_BY_NAME = _READS_ALL_NORMS = (1, 3, 0)
_SAMPLES_WITH_A_HEAD = (1, 4, 0)  # earlier ones decode greedily, unless they are told
_PREFILL_GRAPH_KEYS = _SCHEDULES_BY_LAST_BATCH = (1, 4, 0)


def _export(deployment: Deployment, version: Version) -> Export:
    config, roles, head = deployment.config, deployment.roles, deployment.head
    caveats = []
    if wanted := deployment.quantizes_on_load:
        caveats.append(
            f"model.quantization={wanted}: TensorRT-LLM does not quantise on load, and serves this "
            f"checkpoint unquantised. Name an {wanted.upper()} one."
        )
    if head and head.is_speculators:
        caveats.append("draft.path: this head is in the speculators layout, which is vLLM's.")
    if head and head.revision:
        caveats.append(f"draft.revision: TensorRT-LLM takes the head's latest commit, not {head.revision}.")
    newer_norms = [norm for norm in head.norms if norm in ("fc_norm", "norm_output")] if head else []
    if newer_norms and release(version) < _READS_ALL_NORMS:
        raise BadInput(
            f"draft: TensorRT-LLM {version} cannot serve a head with {' and '.join(newer_norms)}. "
            "Use release 1.3 or newer, or another head."
        )
    programs = [
        Program(
            role.name,
            _settings(deployment, role, version, caveats),
            ("trtllm-serve",),
            (config.model.path, "--config", "{config}", "--host", HOST, "--port", str(role.port)),
            role.ranks.tp,
        )
        for role in roles
    ]
    if len(roles) > 1:
        servers = {f"{r.name}_servers": {"num_instances": 1, "urls": [f"{HOST}:{r.port}"]} for r in roles}
        settings = {"hostname": HOST, "port": deployment.port, **servers}
        # By default it waits three minutes for the roles, which a large model exceeds.
        arguments = ("disaggregated", "-c", "{config}", "-t", str(round(config.backend.start_timeout_s)))
        programs.append(Program("router", settings, ("trtllm-serve",), arguments))
    return Export(programs, caveats)


def _settings(deployment: Deployment, role: Role, version: Version, caveats: list[str]) -> dict[str, Any]:
    config, ranks = deployment.config, role.ranks
    block = max(1 << (deployment.page_size - 1).bit_length(), 2)
    if block != role.page_size:
        caveats.append(f"A page of {role.page_size} tokens: TensorRT-LLM's blocks hold {block}.")
    graphs = {"batch_sizes": list(role.graph_sizes), "enable_padding": config.graphs.padding}
    settings: dict[str, Any] = {
        "dtype": deployment.dtype or "auto",
        "tensor_parallel_size": ranks.tp,
        "moe_expert_parallel_size": ranks.ep,
        "enable_attention_dp": ranks.attention_dp,
        "max_batch_size": role.max_batch,
        # A chunk is cut down to whole blocks, so the budget must leave room for one.
        "max_num_tokens": deployment.step_tokens(role) + max(block - role.prefill_chunk, 0),
        "enable_chunked_prefill": True,
        "kv_cache_config": {
            "enable_block_reuse": config.kv.prefix_cache,
            "dtype": "fp8" if config.kv.dtype == "fp8" else "auto",
            "tokens_per_block": block,
            "free_gpu_memory_fraction": config.kv.memory_fraction,
            **({"max_tokens": role.pages * role.page_size} if role.pages else {}),
        },
        "cuda_graph_config": graphs if role.graph_sizes else None,  # an empty list would mean the default one
        "return_perf_metrics": True,  # which serves the counters
    }
    if config.model.revision:
        settings |= dict.fromkeys(("revision", "tokenizer_revision"), config.model.revision)
    tokens = list(role.prefill_graphs)
    if tokens and release(version) >= _PREFILL_GRAPH_KEYS:
        settings |= {"prefill_cuda_graph_backend": "piecewise", "prefill_capture_num_tokens": tokens}
    elif tokens:
        settings["torch_compile_config"] = {"enable_piecewise_cuda_graph": True, "capture_num_tokens": tokens}
    if deployment.speculates:
        settings["speculative_config"] = _drafting(deployment, version)
    if deployment.looks_up_ngrams:
        settings["disable_overlap_scheduler"] = True  # its lookup runs on the host
        caveats.append("draft.min_match: TensorRT-LLM takes a match of any length.")
    if deployment.is_minimax_m3:
        settings["sparse_attention_config"] = _sparse_attention(
            bool(deployment.speculates and role.graph_sizes), caveats
        )
    if role.name != "aggregated":
        settings["cache_transceiver_config"] = {"backend": "DEFAULT"}
    if role.name == "context":
        settings["disable_overlap_scheduler"] = True  # releases before 1.3 need it
    return settings


def _drafting(deployment: Deployment, version: Version) -> dict[str, Any]:
    draft, head = deployment.config.draft, deployment.head
    lengths: dict[str, Any] = {"max_draft_len": draft.tokens}
    if deployment.draft_ranges:
        lengths["draft_len_schedule"] = {last: length for _, last, length in deployment.draft_ranges}
    if not head:
        own_and_latest = {"is_public_pool": False, "is_use_oldest": False}
        return {
            "decoding_type": "NGram",
            **lengths,
            "max_matching_ngram_size": draft.max_match,
            **own_and_latest,
        }
    is_new = release(version) >= _EAGLE3_BY_NAME
    return {
        "decoding_type": "Eagle3" if is_new else "Eagle",
        "speculative_model" if is_new else "speculative_model_dir": head.path,
        **lengths,
        **({"allow_advanced_sampling": True} if release(version) < _SAMPLES_WITH_A_HEAD else {}),
        # It counts layer outputs.
        **({"eagle3_layers_to_capture": [tap - 1 for tap in head.taps]} if head.taps else {}),
    }


def _why_no_schedule(deployment: Deployment, version: Version) -> str | None:
    if release(version) < _SCHEDULES_BY_LAST_BATCH:
        return "the meaning of TensorRT-LLM's own has changed, and is known from 1.4"
    starts_at_the_most = deployment.draft_ranges[0][2] == deployment.config.draft.tokens
    return None if starts_at_the_most else "TensorRT-LLM needs the smallest batches to have the most drafts"


def _sparse_attention(verifies_in_graphs: bool, caveats: list[str]) -> dict[str, str]:
    caveats.append("MiniMax-M3's checkpoint brings its own code. To run it, add `trust_remote_code: true`.")
    if not verifies_in_graphs:
        return {"algorithm": "minimax_m3"}
    caveats.append("MiniMax-M3 with a head and decode graphs needs the MSA kernels, which run on Blackwell.")
    return {"algorithm": "minimax_m3", "implementation": "msa"}


TRTLLM = Exporter(
    *("trtllm", "TensorRT-LLM", "tensorrt_llm", Version("1.2.0"), Version("1.4.0"), _export, ()),
    variable_prefixes=("TRTLLM_", "TLLM_"),
    stock_settings={
        **dict.fromkeys(("revision", "tokenizer_revision", "return_perf_metrics")),
        **dict.fromkeys(("speculative_config", "sparse_attention_config")),
        **{"tensor_parallel_size": 1, "moe_expert_parallel_size": 1, "enable_attention_dp": False},
        # Its requests take no salt, so only this setting keeps them from its cache.
        "kv_cache_config": {"enable_block_reuse": None, "dtype": "auto"},
    },
    takes_json_flags=False,
    why_no_schedule=_why_no_schedule,
)
