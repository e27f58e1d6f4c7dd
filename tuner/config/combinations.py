"""Keys that are each valid, but not together."""

from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.schema import Config


def check_combinations(config: Config, capabilities: Capabilities) -> None:
    """A setting that could have no effect is an error, most of all a gate that could never fail."""
    gates = config.gates
    # A backend with settings of its own has whichever head it was started with.
    may_have_its_own = capabilities.counts_drafts and not capabilities.serves_the_config
    has_draft = config.draft.name != "none" or may_have_its_own or config.backend.sets_speculation
    _check_backend(config, capabilities)
    check_ranks(config)
    if (config.workload.name == "file") != (config.workload.path is not None):
        raise BadInput("workload.path and workload=file go together. Set both, or neither.")
    if (config.draft.name == "eagle3") != (config.draft.path is not None):
        raise BadInput("draft.path and draft=eagle3 go together. Set both, or neither.")
    _check_draft(config)
    for section, source in (("model", config.model), ("draft", config.draft)):
        if source.revision and not (source.path and not Path(source.path).is_dir()):
            raise BadInput(f"{section}.revision needs a hub id in {section}.path. Name one, or use null.")
    if config.model.layers and not config.model.random_weights:
        raise BadInput(
            "model.layers: a part of a model serves only for timing. Add model.random_weights=true."
        )
    search, cluster = config.search, config.cluster
    if search.objective == "goodput" and not config.goodput.is_set:
        raise BadInput(
            "search.objective: goodput needs a limit. Set goodput.ttft_ms, .tpot_ms or .latency_ms."
        )
    if config.seeks_capacity and not config.goodput.is_set:
        raise BadInput(
            "goodput: a capacity is the highest rate that keeps your latency limits, and none is given. "
            "Set goodput.ttft_ms, .tpot_ms or .latency_ms."
        )
    if search.concurrencies and search.objective != "pareto":
        raise BadInput("search.concurrencies needs search.objective=pareto. Add that, or use [].")
    if config.workload.burstiness != 1 and config.workload.rate is None and not config.seeks_capacity:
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
        "min_eval_accuracy": (config.probes.eval, "a file at probes.eval"),
        "min_logit_agreement": (config.probes.logit_requests, "probes.logit_requests above 0"),
        "reference": (
            has_draft or config.workload.name == "gsm8k" or config.probes.eval or gates.speed_limits,
            "a draft or workload=gsm8k, or a file at probes.eval, or a speed gate such as "
            "gates.max_throughput_drop",
        ),
        **dict.fromkeys(gates.speed_limits, (gates.reference or gates.record, "gates.reference")),
    }
    for key, (present, what) in needs.items():
        if getattr(gates, key) is not None and not present:
            raise BadInput(f"gates.{key} needs {what}. Add that, or set the gate to null.")


def _check_draft(config: Config) -> None:
    draft = config.draft
    if draft.schedule and draft.name == "none":
        raise BadInput("draft.schedule needs a draft. Add draft=ngram or a head in draft.path, or use null.")
    if draft.min_match > draft.max_match:
        raise BadInput(
            f"draft.min_match is above draft.max_match={draft.max_match}. Lower it, or raise that."
        )
    if draft.name == "ngram" and draft.layer_ids:
        raise BadInput("draft.layer_ids is for a head, and draft=ngram has none. Use null.")


def _check_backend(config: Config, capabilities: Capabilities) -> None:
    if capabilities.needs_url and not config.backend.url:
        raise BadInput(
            f"backend={config.backend.name} needs backend.url. "
            "Add that, or name an engine that can be started."
        )
    for key, reason in capabilities.unused_keys.items():
        if config.value_of(key):
            raise BadInput(f"{key} has no effect: {reason}. Change either.")
    if config.backend.base == "stock" and not capabilities.starts_servers:
        raise BadInput(
            "backend.base=stock needs a server that servetune starts. Use auto, or name an engine."
        )
    if config.backend.base == "stock" and capabilities.takes_our_config:
        raise BadInput(
            "backend.base=stock: the defaults of servetune's own server are this config's. Use auto."
        )
    flag, turns_it_on = config.backend.own_prefix_cache or (None, True)
    if config.kv.prefix_cache and not turns_it_on:
        raise BadInput(f"{flag} turns off the cache that kv.prefix_cache=true asks for. Remove either.")
    is_supported = {
        "gates.min_choice_accuracy": capabilities.gives_logits,
        "gates.max_memory_gb": capabilities.measures_memory,
        "gates.max_graph_memory_mb": capabilities.measures_memory,
        "gates.max_capture_s": capabilities.times_graphs,
        "probes.multiple_choice": capabilities.gives_logits,
        "cluster.address": capabilities.runs_our_runtime,
        "model.layers": capabilities.takes_our_config,
    }
    for key, supported in is_supported.items():
        value = config.value_of(key)
        is_set = value is not None if key.startswith("gates.") else bool(value)
        if is_set and not supported:
            raise BadInput(f"{key} is not supported on a server. Leave it out, or use backend=builtin.")
    if config.probes.logit_requests and config.model.random_weights and not capabilities.takes_our_config:
        raise BadInput(
            "probes.logit_requests: a server's random weights are not ours. Use a checkpoint, or 0."
        )
    if config.fault != "none" and not capabilities.runs_our_runtime:
        raise BadInput("fault: only the built-in runtime can inject one. Use fault=none, or backend=builtin.")


def check_ranks(config: Config) -> None:
    for section, layout in (("parallel", config.parallel), ("context", config.context)):
        if layout.tp % layout.ep:
            choices = ", ".join(str(ep) for ep in range(1, layout.tp + 1) if layout.tp % ep == 0)
            raise BadInput(f"{section}.ep must divide {section}.tp={layout.tp}. Choose from {choices}.")
