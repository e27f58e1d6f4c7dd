"""A page's decision and leading tables, to paste into a pull request."""

import re
from collections.abc import Iterator, Sequence

from servetune.dashboards.base.page import Page, Row, Table
from servetune.dashboards.formats.prose import code_spans


def markdown(page: Page, is_in_a_sweep: bool) -> str:
    return "\n\n".join(block for block in _blocks(page, is_in_a_sweep) if block) + "\n"


def _blocks(page: Page, is_in_a_sweep: bool) -> Iterator[str]:
    findings, decision = page.findings, page.findings.decision
    yield f"**{_plain(decision.headline)}**"
    yield from (f"> **Warning:** {_prose(warning)}" for warning in page.warnings)
    yield _bullets([*decision.grounds, *page.caveats])
    for step in decision.steps:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", step.command)), default=0))
        yield f"{_plain(step.label)}:\n\n{fence}sh\n{step.command}\n{fence}"
    for section in (section for section in findings.sections if section.leads):
        yield f"**{_plain(section.title)}**"
        yield from (_table(block) if isinstance(block, Table) else _plain(block) for block in section.blocks)
    yield f"**{_plain(page.title)}**"
    yield _bullets(["; ".join(page.identity), *findings.context])
    if is_in_a_sweep:
        yield "[The report of its sweep](../report.md)"


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", re.sub(r"\s+", " ", text))


def _prose(text: str) -> str:
    return "".join(f"`{part}`" if is_code else _plain(part) for part, is_code in code_spans(text))


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_plain(line)}" for line in lines)


def _table(table: Table) -> str:
    status = [table.status_header] if table.has_status else []
    header = list(map(_plain, [table.subject, *status, *table.headers]))
    rows = (
        [_name(row), *map(_plain, [*([row.status.text] if row.status else []), *row.cells])]
        for row in table.rows
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _name(row: Row) -> str:
    name = f"[{_plain(row.name)}]({row.job}/report.md)" if row.job else _plain(row.name)
    return f"{name} **({_plain(row.badge.text)})**" if row.badge else name
