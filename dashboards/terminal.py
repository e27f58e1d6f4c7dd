"""The closing summary of a run, from its result.json."""

import json
import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from servetune.dashboards.benchmarks import bench_engine, bench_gemm
from servetune.dashboards.parts import Result, figure, new_table
from servetune.dashboards.serving import (
    METRICS,
    acceptance_table,
    gates_table,
    gemm_use,
    graph_list,
    heading,
    metrics_table,
    what_ran,
)
from servetune.dashboards.tuning import tune


def summary(result: Result) -> Group:
    config, environment = result["config"], result["environment"]
    has_best = result["command"] == "tune" and result["verdict"] != "infeasible"
    fault = environment.get("fault")
    return Group(
        "",
        *body(result),
        *([Text(f"Injected fault: {fault}.", "bold red")] if fault else []),
        *filter(None, [environment.get("caveat")]),
        "",
        f"Files:   {config['out']}",
        f"Report:  {config['out']}/report.html",
        *([f"Run it:  {_rerun_command(config)}"] if has_best else []),
        f"Browse:  {config['tracking']['uri'] or shlex.join(['servetune', 'ui', 'home=' + config['home']])}",
    )


def body(result: Result) -> Iterator[RenderableType]:
    return _BODIES[result["command"]](result)


def _rerun_command(config: Result) -> str:
    return f"servetune measure --config-dir {shlex.quote(config['out'])} --config-name best"


def _measure(result: Result) -> Iterator[RenderableType]:
    yield from heading(result)
    yield metrics_table(result)
    yield from acceptance_table(result)
    yield from gates_table(result)
    if not result["config"]["backend"]["url"]:
        yield f"Graphs: {graph_list(result['config']['graphs'])}."
    yield from what_ran(result)


def _diagnose(result: Result) -> Iterator[RenderableType]:
    yield from heading(result)
    table = new_table("variable", "change", "length", "control", "drop")
    for tried in result["experiments"]:
        lengths = (figure(tried.get(key)) for key in ("acceptance_length", "control_length"))
        outcome = "run failed" if "failure" in tried else "gone" if tried["drop_gone"] else "there"
        variable = "remedy, again" if tried["stage"] == "remedy" else tried["variable"]
        table.add_row(
            variable, Text(" ".join(tried["overrides"])), *lengths, outcome if result["dropped"] else "none"
        )
    yield table
    for variable, reason in result["untested"].items():
        yield f"Not tested: {variable}, since {reason}."
    if not result["dropped"]:
        yield Text("No drop: the config accepts as many drafts as its control does.", "bold green")
    elif not result["cause"]:
        yield Text("Acceptance drops, and no single change brings it back.", "bold red")
    else:
        yield f"The drop depends on: {', '.join(result['conditions'])}."
        yield Text(f"Cause:   {result['cause']}", "bold")
        yield Text(f"Remedy:  {shlex.join(result['remedy'])}", "bold green")


def _train_draft(result: Result) -> Iterator[RenderableType]:
    metrics = result["metrics"]
    yield Text(
        f"EAGLE3 for {result['config']['model']['path']}, on {result['environment']['device']}", "bold"
    )
    yield f"Trained on {metrics['answers']:,} answers of {metrics['answer_tokens']:,} tokens in all."
    table = new_table("KV heads", "parameters", "steps", "top-1 on the training data, by draft step")
    for head in result["heads"]:
        shares = ", ".join(f"{share:.1%}" for share in head["training_top1_by_step"])
        table.add_row(str(head["kv_heads"]), f"{head['parameters']:,}", str(head["steps"]), shares)
    yield table
    for head in result["heads"]:
        paths = f"model.path={result['config']['model']['path']}", f"draft.path={head['path']}"
        yield f"Measure: servetune measure {shlex.join(paths)}"


def _compare(result: Result) -> Iterator[RenderableType]:
    first, *others = result["sides"]
    yield from heading(result)
    for side in others:
        values = (s["name"].partition("=")[2] for s in (first, side))
        table = new_table(result["config"]["compare"]["key"], *values, "change", "95% interval")
        for key, label in METRICS.items():
            if key in first["metrics"] or key in side["metrics"]:
                change = side["change"].get(key)
                shown = (
                    [f"{change['mean']:+.1%}", f"{change['low']:+.1%} to {change['high']:+.1%}"]
                    if change
                    else ["", ""]
                )
                table.add_row(label, *(figure(s["metrics"].get(key)) for s in (first, side)), *shown)
        yield table
        for key, (before, after) in side["config_difference"].items():
            yield Text(f"{key}: {json.dumps(before)} -> {json.dumps(after)}")
        gain = side["change"]["output_tok_s"]
        pace = (
            "faster"
            if gain["low"] > 0
            else "slower"
            if gain["high"] < 0
            else "not shown to be faster or slower"
        )
        if any(s["metrics"].get("failed_requests") for s in (first, side)):
            pace = f"{pace}, but requests failed"
        repeats = len(side["repeats"])
        yield Text(
            f"Against {first['name']}, {side['name']} is {pace} ({repeats} interleaved repeats).", "bold"
        )
    yield from gates_table(result)
    for side in result["sides"]:
        if (gemm := side.get("gemm")) and gemm["in_graphs"] != "none":
            yield Text(f"{side['name']}: {' '.join(gemm_use(gemm))}")


_BODIES = {
    "measure": _measure,
    "tune": tune,
    "diagnose": _diagnose,
    "train-draft": _train_draft,
    "compare": _compare,
    "bench gemm": bench_gemm,
    "bench engine": bench_engine,
}
