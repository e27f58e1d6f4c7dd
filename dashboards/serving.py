"""The parts of a summary that describe a serving run."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.parts import figure, model_name, new_table
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import GraphsConfig, ParallelConfig
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.trials.findings import AcceptanceBreakdown, Metrics
from servetune.tuner.trials.measurement import GemmUse
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.serving import GatedResult, ServingResult

METRICS = {
    "output_tok_s": "output tokens/s",
    "total_tok_s": "total tokens/s",
    "user_tok_s": "tokens/s for each user",
    "goodput_req_s": "goodput, requests/s",
    "good_share": "share of good requests",
    "ttft_ms_p50": "TTFT p50, ms",
    "ttft_ms_p99": "TTFT p99, ms",
    "tpot_ms_p50": "TPOT p50, ms",
    "tpot_ms_p99": "TPOT p99, ms",
    "acceptance_length": "acceptance length",
    "acceptance_rate": "acceptance rate",
    "gsm8k_accuracy": "GSM8K exact match",
    "choice_accuracy": "multiple-choice accuracy",
    "logit_agreement": "top-1 logit agreement",
    "logit_kl": "logit KL, nats",
    "failed_requests": "failed requests",
    "memory_gb": "memory in use, GB",
}


def graph_list(graphs: GraphsConfig) -> str:
    return f"{list(graphs.batch_sizes)}, {'padded' if graphs.padding else 'exact sizes only'}"


def heading(result: Result) -> Iterator[RenderableType]:
    config, environment = result.config, result.environment
    model, workload = config.model, config.workload
    precision = model.dtype if model.quantization == "none" else model.quantization.upper()
    facts = f" ({precision}, {environment.weights} weights)" if result.knows_settings else ""
    yield Text(f"{model_name(model)}{facts}", "bold")
    if not result.ran_on_our_runtime:
        shortlist = ", from the built-in runtime's shortlist" if environment.shortlist else ""
        release = environment.versions.get(environment.backend, "(release unknown)")
        yield f"Served by {environment.backend} {release}{shortlist}"
    if result.knows_settings:
        draft = config.draft
        place = f" ({draft.kv} KV)" if result.ran_on_our_runtime else ""
        head = "no draft" if draft.name == "none" else f"draft {draft.path or draft.name}{place}"
        yield f"{_arm(config)}; {head}; {config.kv.dtype} KV cache"
    yield (
        f"{environment.device}; {workload.path or workload.name}, {workload.requests} requests "
        f"of up to {workload.max_tokens} tokens, {_arrivals(workload)}"
    )


def _arm(config: Config) -> str:
    ranks, context = _layout(config.parallel), _layout(config.context)
    if config.arm.name == "disaggregated" and (ranks or context):
        ranks = f"{context or 'one rank'} to {ranks or 'one rank'}"
    return f"{config.arm.name}, {ranks}" if ranks else config.arm.name


def _layout(ranks: ParallelConfig) -> str:
    replicated = " with attention DP" if ranks.attention_dp else ""
    return f"TP{ranks.tp}/EP{ranks.ep}{replicated}" if ranks.tp > 1 else ""


def _arrivals(workload: WorkloadConfig) -> str:
    rate = workload.rate
    if workload.replay:
        return "arriving as in the file" + (f", scaled to {rate:g} a second" if rate else "")
    if rate is None:
        return f"{workload.concurrency} at a time"
    kind = "Poisson" if workload.burstiness == 1 else f"burstiness {workload.burstiness:g}"
    return f"arriving at {rate:g} a second ({kind})"


def what_ran(result: ServingResult) -> Iterator[RenderableType]:
    steps, gemm, kv, metrics = result.steps, result.gemm, result.kv, result.metrics
    if steps:
        decode, replays = sum(steps.decode_by_batch.values()), sum(steps.replays_by_size.values())
        yield (
            f"Steps: {decode} decode ({decode - replays} without a graph), {steps.prefill} with prefill "
            f"({steps.prefill - steps.prefill_replays} without a graph); {steps.preemptions} preemptions."
        )
    if kv and kv.draft_bytes_per_token:
        yield (
            f"KV per token: {kv.draft_bytes_per_token:,} bytes for the draft and "
            f"{kv.target_bytes_per_token:,} for the target, which keeps {kv.target_share:.1%} of the pool."
        )
    transferred = metrics.get("transfer_bytes")
    if transferred is not None:
        yield f"Handoff: {transferred / 1e6:,.1f} MB in {metrics['transfer_ms']:,.1f} ms."
    if gemm and gemm.in_graphs == "none":
        yield f"GEMM: gemm.backend={result.config.gemm.backend} has no effect without quantised layers."
    elif gemm:
        yield from gemm_use(gemm)


def gemm_use(gemm: GemmUse) -> Iterator[str]:
    fallback = f" (fallback: {gemm.fallback})" if gemm.fallback else ""
    yield f"GEMM: {gemm.in_graphs} in decode graphs, {gemm.eager} in other steps{fallback}."
    tuned, untuned = gemm.tuned_shapes, gemm.default_shapes
    if tuned or untuned:
        rows = f" (M = {', '.join(map(str, sorted({shape.m for shape in untuned})))})" if untuned else ""
        yield f"Tiles: {len(tuned)} shapes from a tile table, and {len(untuned)} on their default tile{rows}."


def metrics_table(metrics: Metrics) -> Table:
    table = new_table("metric", "value")
    for key, label in METRICS.items():
        if key in metrics:
            table.add_row(label, figure(metrics[key]))
    return table


def acceptance_table(acceptance: AcceptanceBreakdown | None) -> Iterator[RenderableType]:
    if not (acceptance and acceptance.overall):
        return
    parts = {
        "overall": acceptance.overall,
        "first round": acceptance.first_round,
        "steady state": acceptance.steady_state,
        "first step": acceptance.first_step,
        **{name if name == "eager" else f"graph {name}": p for name, p in acceptance.by_graph_size.items()},
    }
    table = new_table("acceptance", "length", "95% interval", "rounds")
    for name, part in parts.items():
        if part:
            interval = " to ".join(map(figure, part.length_interval or [None]))
            table.add_row(name, figure(part.length), interval, str(part.rounds))
    yield table
    if shares := acceptance.by_position:
        yield f"Accepted by draft position: {', '.join(f'{share:.1%}' for share in shares)}."


def gates_table(result: GatedResult) -> Iterator[RenderableType]:
    if result.gates:
        table = new_table("gate", "value", "limit", "reference", "")
        for gate in result.gates:
            figures = map(figure, (gate.value, gate.limit, gate.reference))
            passed = "passed" if gate.conclusive else "too few rounds to tell"
            table.add_row(gate.name, *figures, passed if gate.passed else Text("FAILED", "bold red"))
        yield table
    has_drafts = isinstance(result, ServingResult) and result.acceptance
    if result.provisional and (result.gates or has_drafts):
        yield "Provisional: not tested against a recorded reference (gates.reference)."
