"""A report's content. Every format shows this one value, so that they cannot disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from servetune.dashboards.base.chart import Chart

Tone = Literal["good", "plain", "bad"]
Cell = str | float | None


@dataclass(frozen=True)
class Status:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Row:
    name: str
    cells: Sequence[str]
    status: Status | None = None
    badge: Status | None = None  # such as "winner"
    job: str | None = None  # the folder of a sweep's job, whose report it links to


@dataclass(frozen=True)
class Table:
    subject: str  # the header of the rows' names
    headers: Sequence[str]
    rows: Sequence[Row]
    status_header: str = "gates"

    @property
    def has_status(self) -> bool:
        return any(row.status for row in self.rows)


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Table]
    leads: bool = False  # it comes before the charts, and is in the Markdown too
    in_terminal: bool = True
    is_folded: bool = False


@dataclass(frozen=True)
class Step:
    label: str
    command: str


@dataclass(frozen=True)
class Decision:
    tone: Tone
    headline: str
    grounds: Sequence[str]
    steps: Sequence[Step] = ()


@dataclass(frozen=True)
class Findings:
    """The part of a page that depends on the kind of result."""

    context: Sequence[str]  # what ran, and where
    decision: Decision
    sections: Sequence[Section]
    charts: Sequence[Chart]
    sheet: Sequence[Sequence[Cell]]  # report.csv, with its header


@dataclass(frozen=True)
class Page:
    title: str
    identity: Sequence[str]  # its date, study and run id
    warnings: Sequence[str]
    caveats: Sequence[str]  # what holds for every such run, as for any on a CPU
    findings: Findings
    notes: Sequence[str] = ()
    record: str | None = None  # the environment and the config
    jobs: Mapping[str, "Page"] = field(default_factory=dict)  # of a sweep, by folder
