"""`sglang.launch_server --config`."""

import math
from typing import Any

from packaging.version import Version

from servetune.runtime.base.errors import BadInput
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

_ATTENTION_DP_SIZE = (0, 5, 22)
_HAS_SCHEDULES = (1, 0, 1)
_SCHEDULE_FILE = "sglang-schedule.json"
_MODES = {"context": "prefill", "generation": "decode"}
_BOOTSTRAP_PORT = 8998


def _export(deployment: Deployment, version: Version) -> Export:
    caveats = ["kv.memory_fraction: mem-fraction-static counts the weights too, so it is left to SGLang."]
    roles, head = deployment.roles, deployment.head
    if head and head.is_speculators:
        caveats.append("draft.path: this head is in the speculators layout, which is vLLM's.")
    if head and "norm_before_residual" in head.norms:
        caveats.append(
            "draft.path: SGLang ignores this head's norm_before_residual, so acceptance will fall."
        )
    if deployment.speculates and len(roles) == 1:
        caveats.append("With a draft, SGLang runs prompt chunks and decoding requests in separate steps.")
    if deployment.looks_up_ngrams:
        if any(role.ranks.attention_dp and role.ranks.tp > 1 for role in roles):
            raise BadInput("draft: SGLang has no n-gram drafts under attention DP. Turn either off.")
        caveats.append(
            "draft=ngram: SGLang also looks among other requests' tokens, and has no draft.min_match, so "
            "acceptance will differ."
        )
    # With one candidate for each range of batches, its adaptive drafting is a plain schedule.
    schedule = {str(first): {"candidate_steps": [length]} for first, _, length in deployment.draft_ranges}
    scheduling = ("--speculative-adaptive-config", f"{{folder}}/{_SCHEDULE_FILE}") if schedule else ()
    start = ("python3", "-m", "sglang.launch_server")
    # It refuses a head whose context is shorter than the target's, as most public ones are.
    variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"} if head else {}
    programs = [
        Program(
            r.name,
            _settings(deployment, r, version, caveats),
            start,
            ("--config", "{config}", *scheduling),
            r.ranks.tp,
            variables,
            json_files={_SCHEDULE_FILE: schedule} if schedule else {},
        )
        for r in roles
    ]
    if len(roles) > 1:
        prefill, decode = (f"http://{HOST}:{role.port}" for role in roles)
        arguments = ("--pd-disaggregation", "--prefill", prefill, str(_BOOTSTRAP_PORT), "--decode", decode)
        address = ("--host", HOST, "--port", str(deployment.port))
        router = ("python3", "-m", "sglang_router.launch_router")
        programs.append(Program("router", None, router, (*arguments, *address)))
        caveats.append("The roles need the packages mooncake-transfer-engine and sglang-router.")
        if deployment.config.kv.prefix_cache:
            caveats.append("kv.prefix_cache: only SGLang's prefill role keeps a cache.")
    return Export(programs, caveats)


def _settings(deployment: Deployment, role: Role, version: Version, caveats: list[str]) -> dict[str, Any]:
    config, ranks = deployment.config, role.ranks
    page = deployment.page_size
    if page != role.page_size:
        caveats.append(f"A page of {role.page_size} tokens: SGLang's pages hold {page}.")
    chunk = math.ceil(role.prefill_chunk / page) * page
    if chunk != role.prefill_chunk:
        caveats.append(f"A prefill chunk of {role.prefill_chunk} is rounded up to whole pages: {chunk}.")
    replicas = ranks.tp if ranks.attention_dp else 1  # SGLang divides its limits among them
    data_parallel = (
        {"attn-dp-size": replicas}
        if release(version) >= _ATTENTION_DP_SIZE
        else {"enable-dp-attention": True, "dp-size": replicas}
    )
    return without_unset(
        {
            "model-path": config.model.path,
            "revision": config.model.revision,
            "host": HOST,
            "port": role.port,
            "dtype": deployment.dtype,
            "quantization": deployment.quantizes_on_load,
            "tp-size": ranks.tp,
            "ep-size": ranks.ep,
            **(data_parallel if replicas > 1 else {}),
            "max-running-requests": role.max_batch * replicas,
            "chunked-prefill-size": chunk * replicas,
            "enable-mixed-chunk": role.name == "aggregated" and not deployment.speculates,
            "disable-radix-cache": not config.kv.prefix_cache,
            "enable-cache-report": config.kv.prefix_cache,  # which tells a request's cached tokens
            "sampling-defaults": "openai",  # or the checkpoint's top_k and penalties would apply
            "kv-cache-dtype": deployment.kv_dtype,
            "page-size": page,
            "max-total-tokens": role.pages and role.pages * role.page_size,
            "cuda-graph-bs-decode": list(role.graph_sizes) or None,
            "disable-decode-cuda-graph": not role.graph_sizes,
            "disable-cuda-graph-padding": bool(role.graph_sizes) and not config.graphs.padding,
            "cuda-graph-bs-prefill": list(role.prefill_graphs) or None,
            "disable-prefill-cuda-graph": not role.prefill_graphs,
            **_drafting(deployment),
            "disaggregation-mode": _MODES.get(role.name),
            "disaggregation-bootstrap-port": _BOOTSTRAP_PORT if role.name == "context" else None,
            "enable-metrics": True,
        }
    )


def _drafting(deployment: Deployment) -> dict[str, Any]:
    config, head, draft = deployment.config, deployment.head, deployment.config.draft
    if head:
        return {
            "speculative-algorithm": "EAGLE3",
            "speculative-draft-model-path": head.path,
            "speculative-draft-model-revision": head.revision,
            "speculative-num-steps": draft.tokens,
            "speculative-eagle-topk": 1,
            "speculative-num-draft-tokens": draft.tokens + 1,
            "speculative-adaptive": bool(deployment.draft_ranges),
            # It would take the target's.
            "speculative-draft-model-quantization": "unquant"
            if config.model.quantization != "none"
            else None,
        }
    if not deployment.looks_up_ngrams:
        return {}
    return {
        "speculative-algorithm": "NGRAM",
        "speculative-num-steps": draft.tokens,
        "speculative-num-draft-tokens": draft.tokens + 1,
        "speculative-ngram-max-bfs-breadth": 1,  # a chain, and no tree
        "speculative-ngram-max-trie-depth": draft.max_match + draft.tokens,
    }


def _why_no_schedule(deployment: Deployment, version: Version) -> str | None:
    if deployment.looks_up_ngrams:
        return "SGLang has one only for a head"
    if any(role.ranks.attention_dp and role.ranks.tp > 1 for role in deployment.roles):
        return "SGLang has none under attention DP"
    return "SGLang is known to have one from 1.0.1" if release(version) < _HAS_SCHEDULES else None


# Before 0.5.20, the lists of graph sizes are errors in a config file.
SGLANG = Exporter(
    *("sglang", "SGLang", "sglang", Version("0.5.20"), Version("1.0.1"), _export, ("--load-format", "dummy")),
    variable_prefixes=("SGLANG_", "SGL_"),
    stock_settings={
        **dict.fromkeys(("model-path", "revision", "host", "port", "quantization", "enable-metrics")),
        **dict.fromkeys(("attn-dp-size", "enable-dp-attention", "dp-size", "enable-cache-report")),
        **dict.fromkeys(f"speculative-draft-model-{name}" for name in ("path", "revision", "quantization")),
        **dict.fromkeys(
            f"speculative-{name}" for name in ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")
        ),
        **dict.fromkeys(f"speculative-ngram-max-{name}" for name in ("bfs-breadth", "trie-depth")),
        "speculative-adaptive": None,
        **{"dtype": "bfloat16", "kv-cache-dtype": "bfloat16", "tp-size": 1, "ep-size": 1},
    },
    why_no_schedule=_why_no_schedule,
)
