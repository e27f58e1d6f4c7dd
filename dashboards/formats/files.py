"""A run's or a sweep's report: one HTML page that needs nothing else, its Markdown summary and a CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from servetune.dashboards.base.page import Cell, Page
from servetune.dashboards.formats.html import html
from servetune.dashboards.formats.markdown import markdown
from servetune.dashboards.pages.run import page_of
from servetune.dashboards.pages.sweep import sweep_page
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.sweep import SweepResult


def report_files(result: Result, folder: Path, is_in_a_sweep: bool = False) -> dict[str, str]:
    """By file name. `folder` is where the result lies now."""
    return _files(page_of(result, folder), is_in_a_sweep)


def sweep_report_files(sweep: SweepResult, folder: Path) -> dict[str, str]:
    """By path within the sweep's folder. Its jobs' reports are among them, now with their link back."""
    page = sweep_page(sweep, folder)
    of_jobs = {
        f"{job}/{name}": text
        for job, its_page in page.jobs.items()
        for name, text in _files(its_page, is_in_a_sweep=True).items()
    }
    return of_jobs | _files(page, is_in_a_sweep=False)


def _files(page: Page, is_in_a_sweep: bool) -> dict[str, str]:
    return {
        "report.html": html(page, is_in_a_sweep),
        "report.md": markdown(page, is_in_a_sweep),
        "report.csv": _csv(page.findings.sheet),
    }


def _csv(sheet: Sequence[Sequence[Cell]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run it as a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in sheet)
    return text.getvalue()
