"""What ran, and where: the lines under a report's title."""

from collections.abc import Sequence

from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import GraphsConfig, ModelConfig, ParallelConfig
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.settings import as_shown

_LONGEST_ACRONYM = 5  # as in NVFP4, and unlike bitsandbytes


def shared_context(runs: Sequence[tuple[Result, Config]]) -> list[str]:
    """Only what holds for every one of these configs."""
    first, *others = (_facts(*run) for run in runs)
    shared = (
        [fact for fact in line if all(fact in other[index] for other in others)]
        for index, line in enumerate(first)
    )
    return ["; ".join(line) for line in shared if line]


def model_name(model: ModelConfig) -> str:
    return f"The first {model.layers} layers of {model.path}" if model.layers else model.path


def graph_list(graphs: GraphsConfig) -> str:
    if not graphs.batch_sizes:
        return "none"
    return f"{list(graphs.batch_sizes)}, {'padded' if graphs.padding else 'exact sizes only'}"


def _facts(result: Result, config: Config) -> list[list[str]]:
    workload = config.workload
    traffic = [
        str(workload.path or workload.name),
        f"{workload.requests:,} requests of up to {workload.max_tokens:,} tokens",
        _arrivals(workload, config.seeks_capacity and result.command in ("capacity", "tune")),
    ]
    return [
        _model(result, config),
        _server(result, config),
        _serving(result, config) if result.knows_settings else [],
        [result.environment.device, *traffic],
    ]


def _model(result: Result, config: Config) -> list[str]:
    model = config.model
    stored = [] if result.stored_as == "none" else [f"checkpoint stored as {_format(result.stored_as)}"]
    if not result.knows_settings:  # the server may have quantised it on loading
        return [model_name(model), *stored]
    weights = "random weights" if model.random_weights else "real weights"
    own_flags = " ".join([*config.backend.args, config.backend.flags or ""])
    if "quantization" in own_flags or (config.backend.base == "stock" and model.quantization == "none"):
        return [model_name(model), *stored, weights]
    precision = model.dtype if model.quantization == "none" else _format(model.quantization)
    return [model_name(model), precision, weights]


def _format(name: str) -> str:
    return name.upper() if len(name) <= _LONGEST_ACRONYM else name


def _server(result: Result, config: Config) -> list[str]:
    if result.ran_on_our_runtime:
        return []
    environment, name = result.environment, config.backend.name
    shortlist = ", from the built-in runtime's shortlist" if environment.shortlist else ""
    return [f"Served by {name} {environment.versions.get(name, '(release unknown)')}{shortlist}"]


def _serving(result: Result, config: Config) -> list[str]:
    backend = config.backend
    own = [f"{name}={as_shown(value)}" for name, value in (backend.args | backend.env).items()]
    own += [backend.flags] if backend.flags else []
    own += ["prefix cache"] if config.kv.prefix_cache else []
    if backend.base == "stock":
        return ["the engine's stock settings", *own]
    draft, drafting = config.draft, [] if backend.sets_speculation else ["no draft"]
    if draft.name != "none":
        place = f" ({draft.kv} KV)" if result.ran_on_our_runtime and draft.has_a_head else ""
        length = f"draft {'schedule' if draft.schedule else 'length'} {draft.shown_length}"
        drafting = [f"draft {draft.path or draft.name}{place}", length]
    return [_arm(config), *drafting, f"{config.kv.dtype} KV cache", *own]


def _arm(config: Config) -> str:
    ranks, context = _layout(config.parallel), _layout(config.context)
    if config.arm.name == "disaggregated" and (ranks or context):
        ranks = f"{context or 'one rank'} to {ranks or 'one rank'}"
    return f"{config.arm.name}, {ranks}" if ranks else config.arm.name


def _layout(ranks: ParallelConfig) -> str:
    replicated = " with attention DP" if ranks.attention_dp else ""
    return f"TP{ranks.tp}/EP{ranks.ep}{replicated}" if ranks.tp > 1 else ""


def _arrivals(workload: WorkloadConfig, is_searched: bool) -> str:
    rate = workload.rate
    kind = "Poisson" if workload.burstiness == 1 else f"burstiness {workload.burstiness:g}"
    if is_searched:
        return f"sent over and over at each rate ({'as in the file' if workload.replay else kind})"
    if workload.replay:
        return "arriving as in the file" + (f", scaled to {rate:g} a second" if rate else "")
    if rate is None:
        return f"{workload.concurrency} at a time"
    return f"arriving at {rate:g} a second ({kind})"
