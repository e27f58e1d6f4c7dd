"""The closing summary of a run, from its result.json."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

Result = Mapping[str, Any]

_METRICS = {
    "output_tok_s": "output tokens/s",
    "total_tok_s": "total tokens/s",
    "ttft_ms_p50": "TTFT p50, ms",
    "ttft_ms_p99": "TTFT p99, ms",
    "tpot_ms_p50": "TPOT p50, ms",
    "tpot_ms_p99": "TPOT p99, ms",
}


def summary(result: Result) -> Group:
    body = {"measure": _measure, "tune": _tune, "bench gemm": _bench_gemm}[result["command"]]
    config = result["config"]
    return Group(
        "",
        *body(result),
        *filter(None, [result["environment"].get("caveat")]),
        "",
        f"Files:   {config['out']}",
        *([f"Run it:  {_rerun_command(config)}"] if result["command"] == "tune" else []),
        f"Browse:  servetune ui {shlex.quote('home=' + config['home'])}",
    )


def _rerun_command(config: Result) -> str:
    return f"servetune measure --config-dir {shlex.quote(config['out'])} --config-name best"


def _table(*headers: str) -> Table:
    columns = (Column(header, justify="right", overflow="fold") for header in headers[1:])
    return Table(headers[0], *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}"


def _graphs(graphs: Result) -> str:
    return f"{graphs['batch_sizes']}, {'padded' if graphs['padding'] else 'exact sizes only'}"


def _heading(result: Result) -> Iterator[RenderableType]:
    environment, model, workload = (
        result["environment"],
        *(result["config"][k] for k in ("model", "workload")),
    )
    precision = "MXFP8" if model["quantization"] == "mxfp8" else model["dtype"]
    yield Text(f"{model['path']} ({precision}, {environment['weights']} weights)", "bold")
    yield (
        f"{environment['device']}; {workload['name']}, {workload['requests']} requests of up to "
        f"{workload['max_tokens']} tokens, {workload['concurrency']} at a time"
    )


def _what_ran(result: Result) -> Iterator[RenderableType]:
    steps, gemm = result["steps"], result["gemm"]
    decode, replays = (sum(steps[key].values()) for key in ("decode_by_batch", "replays_by_size"))
    yield (
        f"Steps: {decode} decode ({decode - replays} without a graph), {steps['prefill']} with prefill; "
        f"{steps['preemptions']} preemptions."
    )
    if gemm["in_graphs"] == "none":
        yield f"GEMM: gemm.backend={result['config']['gemm']['backend']} has no effect without MXFP8 layers."
        return
    fallback = f" (fallback: {gemm['fallback']})" if gemm["fallback"] else ""
    yield f"GEMM: {gemm['in_graphs']} in decode graphs, {gemm['eager']} in eager steps{fallback}."
    if untuned := gemm["default_shapes"]:
        rows = ", ".join(map(str, sorted({shape["m"] for shape in untuned})))
        tuned = len(gemm["tuned_shapes"])
        yield f"Tiles: {tuned} shapes tuned, and {len(untuned)} on their default tile (M = {rows})."


def _metrics_table(result: Result) -> Table:
    table = _table("metric", "value")
    for key, label in _METRICS.items():
        table.add_row(label, _figure(result["metrics"][key]))
    return table


def _measure(result: Result) -> Iterator[RenderableType]:
    yield from _heading(result)
    yield _metrics_table(result)
    yield f"Graphs: {_graphs(result['config']['graphs'])}."
    yield from _what_ran(result)


def _tune(result: Result) -> Iterator[RenderableType]:
    yield from _heading(result)
    confirmation = result["confirmation"]
    if confirmation is None:
        yield _metrics_table(result)
        yield Text("Keep the default: no other config was measured.", "bold")
        return
    default, tuned, gain = (confirmation[key] for key in ("default", "tuned", "gain"))
    table = _table("metric", "default", "tuned", "change")
    for key, label in _METRICS.items():
        before, after = default["metrics"][key], tuned["metrics"][key]
        change = f"{after / before - 1:+.1%}" if before and after else "-"
        table.add_row(label, _figure(before), _figure(after), change)
    table.add_row("shapes with tuned tiles", str(default["tuned_shapes"]), str(tuned["tuned_shapes"]), "")
    yield table
    yield f"Default graphs: {_graphs(default['graphs'])}."
    yield f"Tuned graphs:   {_graphs(tuned['graphs'])}."
    yield (
        f"Throughput gain: {gain['mean']:+.1%} (95% interval {gain['low']:+.1%} to {gain['high']:+.1%}, "
        f"{len(tuned['repeats'])} interleaved pairs)."
    )
    if result["verdict"] == "improved":
        yield Text("Improved: best.yaml holds the tuned config.", "bold green")
    else:
        yield Text(
            "Keep the default: no gain stands out from the noise. best.yaml holds the default.", "bold"
        )
    yield from _what_ran(result)


def _bench_gemm(result: Result) -> Iterator[RenderableType]:
    config, replays = result["config"], result["replay_ms"]
    count = sum(count for _, _, count in config["bench"]["shapes"])
    yield Text(f"Milliseconds for {count} MXFP8 GEMMs in one graph, on random operands", "bold")
    yield f"{result['environment']['device']}; {config['gemm']['activations']} activations"
    table = _table("M", *next(iter(replays.values())), "speed-up")
    for rows, times in replays.items():
        table.add_row(rows, *map(_figure, times.values()), f"{times['cublas_bf16'] / times['tuned']:.2f}x")
    yield table
    worst = max(errors["tuned"] for errors in result["relative_error"].values())
    yield f"The speed-up is tuned against cublas_bf16. Tuned is within {worst:.1e} of the float64 product."
    yield "The floor is modelled: the weights' bytes at the measured copy bandwidth."
