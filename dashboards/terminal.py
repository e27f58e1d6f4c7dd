"""The closing summary of a run, from its result.json."""

import json
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.benchmarks import bench_engine, bench_gemm
from servetune.dashboards.parts import figure, new_table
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
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.benchmarks import EngineBenchResult, GemmBenchResult, TrainingResult
from servetune.tuner.trials.results.serving import (
    ComparedSide,
    CompareResult,
    DiagnoseResult,
    MeasuredExperiment,
    ServingResult,
)
from servetune.tuner.trials.results.tuning import TuneResult


def summary(result: Result) -> Group:
    config, environment = result.config, result.environment
    lines: list[RenderableType] = ["", *body(result)]
    if environment.fault:
        lines.append(Text(f"Injected fault: {environment.fault}.", "bold red"))
    if environment.caveat:
        lines.append(environment.caveat)
    lines += ["", f"Files:   {config.out}", f"Report:  {config.out}/report.html"]
    if isinstance(result, TuneResult) and result.best:
        lines.append(
            f"Run it:  servetune measure --config-dir {shlex.quote(str(config.out))} --config-name best"
        )
    browse = config.tracking.uri or shlex.join(["servetune", "ui", f"home={config.home}"])
    return Group(*lines, f"Browse:  {browse}")


def body(result: Result) -> Iterator[RenderableType]:
    return _BODIES[type(result)](result)


def _measure(result: ServingResult) -> Iterator[RenderableType]:
    yield from heading(result)
    yield metrics_table(result.metrics)
    yield from acceptance_table(result.acceptance)
    yield from gates_table(result)
    if result.knows_settings:
        yield f"Graphs: {graph_list(result.config.graphs)}."
    yield from what_ran(result)


def _diagnose(result: DiagnoseResult) -> Iterator[RenderableType]:
    yield from heading(result)
    table = new_table("variable", "change", "length", "control", "drop")
    for tried in result.experiments:
        lengths, outcome = ("-", "-"), "run failed"
        if isinstance(tried, MeasuredExperiment):
            lengths = figure(tried.acceptance_length), figure(tried.control_length)
            outcome = "gone" if tried.drop_gone else "there"
        variable = "remedy, again" if tried.stage == "remedy" else tried.variable
        table.add_row(
            variable, Text(" ".join(tried.overrides)), *lengths, outcome if result.dropped else "none"
        )
    yield table
    for variable, reason in result.untested.items():
        yield f"Not tested: {variable}, since {reason}."
    if not result.dropped:
        yield Text("No drop: the config accepts as many drafts as its control does.", "bold green")
    elif not result.cause:
        yield Text("Acceptance drops, and no single change brings it back.", "bold red")
    else:
        yield f"The drop depends on: {', '.join(result.conditions)}."
        yield Text(f"Cause:   {result.cause}", "bold")
        yield Text(f"Remedy:  {shlex.join(result.remedy)}", "bold green")


def _compare(result: CompareResult) -> Iterator[RenderableType]:
    first, *others = result.sides
    yield from heading(result)
    for side in others:
        yield _comparison_table(str(result.config.compare.key), first, side)
        for key, (before, after) in side.config_difference.items():
            yield Text(f"{key}: {json.dumps(before)} -> {json.dumps(after)}")
        gain = side.change["output_tok_s"]
        pace = "faster" if gain.low > 0 else "slower" if gain.high < 0 else "not shown to be faster or slower"
        if any(each.metrics.get("failed_requests") for each in (first, side)):
            pace = f"{pace}, but requests failed"
        yield Text(
            f"Against {first.name}, {side.name} is {pace} ({len(side.repeats)} interleaved repeats).", "bold"
        )
    yield from gates_table(result)
    for side in result.sides:
        if side.gemm and side.gemm.in_graphs != "none":
            yield Text(f"{side.name}: {' '.join(gemm_use(side.gemm))}")


def _comparison_table(variable: str, first: ComparedSide, side: ComparedSide) -> Table:
    values = (each.name.partition("=")[2] for each in (first, side))
    table = new_table(variable, *values, "change", "95% interval")
    for key, label in METRICS.items():
        if key in first.metrics or key in side.metrics:
            change = side.change.get(key)
            shown = (
                [f"{change.mean:+.1%}", f"{change.low:+.1%} to {change.high:+.1%}"] if change else ["", ""]
            )
            table.add_row(label, *(figure(each.metrics.get(key)) for each in (first, side)), *shown)
    return table


def _train_draft(result: TrainingResult) -> Iterator[RenderableType]:
    metrics = result.metrics
    yield Text(f"EAGLE3 for {result.config.model.path}, on {result.environment.device}", "bold")
    yield f"Trained on {metrics['answers']:,} answers of {metrics['answer_tokens']:,} tokens in all."
    table = new_table("KV heads", "parameters", "steps", "top-1 on the training data, by draft step")
    for head in result.heads:
        shares = ", ".join(f"{share:.1%}" for share in head.training_top1_by_step)
        table.add_row(str(head.kv_heads), f"{head.parameters:,}", str(head.steps), shares)
    yield table
    for head in result.heads:
        paths = f"model.path={result.config.model.path}", f"draft.path={head.path}"
        yield f"Measure: servetune measure {shlex.join(paths)}"


_BODIES: dict[type[Result], Callable[[Any], Iterator[RenderableType]]] = {
    ServingResult: _measure,
    TuneResult: tune,
    DiagnoseResult: _diagnose,
    TrainingResult: _train_draft,
    CompareResult: _compare,
    GemmBenchResult: bench_gemm,
    EngineBenchResult: bench_engine,
}
