"""A page as one HTML file. Its charts are inline SVG, so it needs no library and no network."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from servetune.dashboards.base.page import Page, Section, Table
from servetune.dashboards.formats.plot_layout import lay_out
from servetune.dashboards.formats.prose import code_spans

_MOST_COLUMNS_ON_A_PHONE = 4  # beside the name


def html(page: Page, is_in_a_sweep: bool) -> str:
    return _template().render(page=page, is_in_a_sweep=is_in_a_sweep)


def _is_wide(table: Table) -> bool:
    return len(table.headers) > _MOST_COLUMNS_ON_A_PHONE


def _has_a_wide_table(section: Section) -> bool:
    return any(isinstance(block, Table) and _is_wide(block) for block in section.blocks)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"lay_out": lay_out, "code_spans": code_spans}
    environment.tests |= {"wide": _is_wide, "holding_a_wide_table": _has_a_wide_table}
    return environment.get_template("report.html")
