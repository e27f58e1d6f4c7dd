"""The closing summary of a run or a sweep."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import rich.table
from rich import box
from rich.console import Group, RenderableType
from rich.text import Text

from servetune.dashboards.base.page import Page, Step, Table
from servetune.dashboards.pages.run import page_of
from servetune.dashboards.pages.sweep import sweep_page
from servetune.dashboards.sections.commands import command
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.sweep import SweepResult

_STYLES = {"good": "bold green", "plain": "bold", "bad": "bold red"}
_FIGURES_OF_A_JOB = 3  # more would not fit beside its name


def summary(result: Result, folder: Path) -> Group:
    config, page = result.config, page_of(result, folder)
    browse = config.tracking.uri or command("ui", f"home={config.home}")
    places = [Step("Files", str(folder)), Step("Report", f"{folder}/report.html")]
    return Group(
        *_lines(page), *map(_labelled, [*places, *page.findings.decision.steps, Step("Browse", browse)])
    )


def sweep_summary(sweep: SweepResult, folder: Path) -> Group:
    page = sweep_page(sweep, folder)
    return Group(*_lines(page, _FIGURES_OF_A_JOB), *map(_labelled, page.findings.decision.steps))


def _lines(page: Page, most_columns: int | None = None) -> Iterator[RenderableType]:
    findings, decision = page.findings, page.findings.decision
    yield ""
    yield from (Text(f"Warning: {warning}", "bold yellow") for warning in page.warnings)
    yield Text(page.title, "bold")
    yield from findings.context
    for section in (section for section in findings.sections if section.in_terminal):
        yield ""
        yield Text(section.title, "bold")
        yield from (_table(b, most_columns) if isinstance(b, Table) else b for b in section.blocks)
    yield ""
    yield Text(decision.headline, _STYLES[decision.tone])
    yield from decision.grounds
    yield from (Text(caveat, "yellow") for caveat in page.caveats)
    yield ""


def _labelled(step: Step) -> str:
    return f"{step.label + ':':<8} {step.command}"


def _table(table: Table, most_columns: int | None) -> rich.table.Table:
    table = replace(table, headers=table.headers[:most_columns])
    status = [table.status_header] if table.has_status else []
    columns = [rich.table.Column(header, overflow="fold") for header in (table.subject, *status)]
    columns += [rich.table.Column(header, justify="right", overflow="fold") for header in table.headers]
    drawn = rich.table.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in table.rows:
        name = f"{row.name} ({row.badge.text})" if row.badge else row.name
        outcome = (
            [Text(row.status.text, "bold red" if row.status.tone == "bad" else "")] if row.status else []
        )
        drawn.add_row(name, *outcome, *row.cells[:most_columns])
    return drawn
