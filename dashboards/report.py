"""A run's or a sweep's report: one HTML page that needs nothing else, a Markdown table and a CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined, Template
from rich.console import RenderableType
from rich.table import Table

from servetune.dashboards.arms import Grid, Row, arms_of, grid_of, knob_cells, own_row, trial_row
from servetune.dashboards.charts import charts_of
from servetune.dashboards.decision import Decision, decision_of, sweep_decision, warnings_of
from servetune.dashboards.plotly_json import Chart
from servetune.dashboards.search_charts import front_chart
from servetune.dashboards.serving import gates_table, heading
from servetune.dashboards.terminal import body
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.serving import GatedResult
from servetune.tuner.trials.results.sweep import SweepResult
from servetune.tuner.trials.results.tuning import TuneResult

_MOST_TRIALS = 200  # in the page's table; result.json has them all


def report_files(result: Result, folder: Path) -> dict[str, str]:
    """By file name. `folder` is where the result lies now."""
    decision, serves = decision_of(result, folder), "output_tok_s" in result.metrics
    context = list(map(str, heading(result))) if serves else []
    gates = _blocks(gates_table(result))[:1] if isinstance(result, GatedResult) and result.gates else []
    details = [block for block in _blocks(body(result)) if block not in (*context, *gates)]
    arms = grid_of(arms_of(result)) if serves else next(b for b in details if isinstance(b, Grid))
    record = result.model_dump(mode="json", include={"environment", "config"})
    return _files(
        f"servetune {result.command}",
        decision,
        warnings_of(result),
        context,
        arms,
        charts_of(result),
        shows_arms=serves,
        gates=gates,
        details=details,
        trials=_trials(result) if isinstance(result, TuneResult) and result.trials else None,
        notes=result.notes,
        record=yaml.safe_dump(
            {key: record[key] for key in ("environment", "config")}, sort_keys=False, allow_unicode=True
        ),
    )


def _trials(result: TuneResult) -> Grid:
    rows = [
        trial_row(f"trial {number}", result, trial) | knob_cells(result, trial)
        for number, trial in enumerate(result.trials[:_MOST_TRIALS])
    ]
    return grid_of(rows).without("arm", "draft KV")


def sweep_report_files(sweep: SweepResult, folder: Path) -> dict[str, str]:
    named = [(f"{job.folder}: {job.label}".removesuffix(": "), job) for job in sweep.jobs]
    results = [job.result for _, job in named if job.result]
    rows: list[Row] = [
        own_row(name, job.result)
        if job.result
        else {"name": name, "gates": f"no result: exit code {job.exit_code}"}
        for name, job in named
    ]
    runs = [(name, job.result.metrics, job.exit_code == 0) for name, job in named if job.result]
    headings = [set(map(str, heading(result))) for result in results]
    shared = [
        line
        for result in results[:1]
        for line in map(str, heading(result))
        if all(line in h for h in headings)
    ]
    return _files(
        f"servetune {sweep.command}, a sweep of {len(named)} jobs",
        sweep_decision(sweep, folder),
        list(dict.fromkeys(warning for result in results for warning in warnings_of(result))),
        shared or sorted({result.environment.device for result in results}),
        grid_of(rows),
        list(front_chart(runs)),
        notes=["Each job has its own report, in the folder of its number."],
    )


def _files(
    title: str,
    decision: Decision | None,
    warnings: Sequence[str],
    context: Sequence[str],
    arms: Grid,
    charts: Sequence[Chart],
    **more: Any,
) -> dict[str, str]:
    absent = {"shows_arms": True, "gates": [], "details": [], "trials": None, "record": None}
    page = _template().render(
        absent | more,
        title=title,
        decision=decision,
        warnings=warnings,
        context=context,
        arms=arms,
        charts=charts,
        plotly=_plotly() if charts else "",
    )
    lines = [*warnings, *(decision.grounds if decision else ()), *context]
    markdown = _markdown(decision.headline if decision else title, arms.without("graphs"), lines)
    return {"report.html": page, "report.md": markdown, "report.csv": _csv(arms)}


def _blocks(summary: Iterable[RenderableType]) -> list[str | Grid]:
    """The terminal's summary, as text and tables."""

    def grid(table: Table) -> Grid:
        columns = (list(map(str, column.cells)) for column in table.columns)
        return Grid([str(column.header) for column in table.columns], list(zip(*columns, strict=True)))

    return [grid(part) if isinstance(part, Table) else str(part) for part in summary]


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))


@cache
def _plotly() -> str:
    return files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8")


def _markdown(headline: str, arms: Grid, lines: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))

    rows = [arms.headers, *arms.shown]
    head, *body_rows = (f"| {' | '.join(map(plain, row))} |" for row in rows)
    table = [head, "|" + "---|" * len(arms.headers), *body_rows]
    return "\n".join([f"**{plain(headline)}**", "", *table, "", *(f"- {plain(line)}" for line in lines), ""])


def _csv(arms: Grid) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run it as a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(inert, row) for row in (arms.headers, *arms.rows)
    )
    return text.getvalue()
