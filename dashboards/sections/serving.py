"""The details of one serving run."""

from collections.abc import Iterator

from servetune.dashboards.base.numbers import METRICS, figure
from servetune.dashboards.base.page import Row, Section, Table
from servetune.dashboards.sections.context import graph_list
from servetune.tuner.trials.findings import AcceptanceBreakdown, Metrics
from servetune.tuner.trials.measurement import GemmUse
from servetune.tuner.trials.results.serving import ServingResult


def metrics_section(metrics: Metrics, title: str = "Metrics") -> Section:
    rows = [Row(label, [figure(metrics[key])]) for key, label in METRICS.items() if key in metrics]
    low, high = metrics.get("eval_accuracy_low"), metrics.get("eval_accuracy_high")
    interval = [f"The eval accuracy's 95% interval is {figure(low)} to {figure(high)}."] if high else []
    return Section(title, [Table("metric", ["value"], rows), *interval])


def acceptance_section(acceptance: AcceptanceBreakdown | None) -> list[Section]:
    if not (acceptance and acceptance.overall):
        return []
    parts = {
        "overall": acceptance.overall,
        "first round": acceptance.first_round,
        "steady state": acceptance.steady_state,
        "first step": acceptance.first_step,
        **{name if name == "eager" else f"graph {name}": p for name, p in acceptance.by_graph_size.items()},
    }
    rows = [
        Row(name, [figure(p.length), " to ".join(map(figure, p.length_interval or [None])), figure(p.rounds)])
        for name, p in parts.items()
        if p
    ]
    blocks: list[str | Table] = [Table("rounds of", ["length", "95% interval", "rounds"], rows)]
    if shares := acceptance.by_position:
        blocks.append(f"Accepted by draft position: {', '.join(f'{share:.1%}' for share in shares)}.")
    return [Section("Acceptance", blocks)]


def runtime_section(result: ServingResult, title: str = "What ran") -> list[Section]:
    lines = list(_what_ran(result))
    return [Section(title, lines)] if lines else []


def _what_ran(result: ServingResult) -> Iterator[str]:
    if result.knows_settings and result.config.backend.base != "stock":
        yield f"Graphs: {graph_list(result.served_config.graphs)}."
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
