"""Keys that are each valid, but not together."""

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config.schema import Config

# They need the model's logits, or a view inside the engine.
_BUILTIN_ONLY = (
    *("gates.min_choice_accuracy", "gates.min_logit_agreement", "gates.max_memory_gb"),
    *("gates.max_graph_memory_mb", "gates.max_capture_s", "probes.multiple_choice", "probes.logit_requests"),
    *("cluster.address", "model.layers"),
)


def check_combinations(config: Config) -> None:
    """A setting that could have no effect is an error, most of all a gate that could never fail."""
    gates, has_draft = config.gates, config.draft.name != "none" or _may_count_drafts(config)
    _check_backend(config)
    check_ranks(config)
    if (config.workload.name == "file") != (config.workload.path is not None):
        raise BadInput("workload.path and workload=file go together. Set both, or neither.")
    if (config.draft.name == "eagle3") != (config.draft.path is not None):
        raise BadInput("draft.path and draft=eagle3 go together. Set both, or neither.")
    if config.model.layers and not config.model.random_weights:
        raise BadInput(
            "model.layers: a part of a model serves only for timing. Add model.random_weights=true."
        )
    search, cluster = config.search, config.cluster
    if search.objective == "goodput" and not config.goodput.is_set:
        raise BadInput(
            "search.objective: goodput needs a limit. Set goodput.ttft_ms, .tpot_ms or .latency_ms."
        )
    if search.concurrencies and search.objective != "pareto":
        raise BadInput("search.concurrencies needs search.objective=pareto. Add that, or use [].")
    if config.workload.burstiness != 1 and config.workload.rate is None:
        raise BadInput("workload.burstiness needs workload.rate. Add that, or use 1.")
    if config.workload.burstiness != 1 and config.workload.replay:
        raise BadInput(
            "workload.burstiness: the file's own arrivals are replayed. Use 1, or workload.replay=false."
        )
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


def _may_count_drafts(config: Config) -> bool:
    """A running server has whichever head it was started with."""
    return bool(config.backend.url) and config.backend.name != "openai"


def _check_backend(config: Config) -> None:
    backend = config.backend
    if backend.name == "openai" and not backend.url:
        raise BadInput("backend=openai needs backend.url. Add that, or name an engine that can be started.")
    unused: tuple[str, ...]
    if not backend.is_external:
        unused = ("url", "metrics_url", "model", "version", "command", "flags")
        reason = "it needs backend=vllm, sglang or trtllm"
    elif backend.url:
        unused, reason = ("version", "command", "flags"), "the server at backend.url is running already"
    else:
        unused, reason = ("metrics_url", "model"), "it describes a server at backend.url"
    for name in unused:
        if getattr(backend, name):
            raise BadInput(f"backend.{name} has no effect: {reason}. Change either.")
    if not backend.is_external:
        return
    for section, name in (key.split(".") for key in _BUILTIN_ONLY):
        if (value := getattr(getattr(config, section), name)) is not None and (value or section == "gates"):
            raise BadInput(
                f"{section}.{name} is not supported on a server. Leave it out, or use backend=builtin."
            )
    if config.fault != "none":
        raise BadInput("fault: only the built-in runtime can inject one. Use fault=none, or backend=builtin.")


def check_ranks(config: Config) -> None:
    for section, layout in (("parallel", config.parallel), ("context", config.context)):
        if layout.tp % layout.ep:
            choices = ", ".join(str(ep) for ep in range(1, layout.tp + 1) if layout.tp % ep == 0)
            raise BadInput(f"{section}.ep must divide {section}.tp={layout.tp}. Choose from {choices}.")
