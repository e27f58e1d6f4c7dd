"""The table of arms: one row for each config that a result measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from servetune.dashboards.base.numbers import figure, label_of
from servetune.dashboards.base.page import Cell, Row, Status, Table
from servetune.dashboards.sections.context import graph_list
from servetune.dashboards.sections.gates import NONE_SET, metric_of
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import Metrics

WINNER = Status("winner", "good")
FAULTY = Status("fault injected", "bad")

_SHEET_FIGURES = (
    *("acceptance_length", "acceptance_rate", "gsm8k_accuracy", "output_tok_s", "goodput_req_s"),
    *("ttft_ms_p50", "tpot_ms_p50", "prefix_hit_rate", "failed_requests", "capacity_req_s"),
)
_PAGE_FIGURES = (
    *("capacity_req_s", "cost_per_million_output_tokens"),
    *("output_tok_s", "goodput_req_s", "ttft_ms_p50", "tpot_ms_p50"),
    *("acceptance_length", "gsm8k_accuracy", "failed_requests"),
)


@dataclass(frozen=True)
class Arm:
    name: str
    config: Config | None  # None for a job that has no result
    metrics: Metrics  # as result.json has them
    gates: Status
    badge: Status | None = None
    typical: Metrics = field(default_factory=dict)  # the figures that a paired change is the ratio of
    settings: Mapping[str, str] | None = None  # by title, if not those of its config
    job: str | None = None

    @property
    def figures(self) -> Metrics:
        return self.metrics | self.typical


def arms_table(subject: str, arms: Sequence[Arm], more_figures: Iterable[str] = ()) -> Table:
    """With the settings in which the arms differ, and each figure that a limit is set on."""
    settings = [_settings(arm) if arm.settings is None else arm.settings for arm in arms]
    known = [each for each in settings if each]
    titles = dict.fromkeys(title for each in known for title in each)
    varied = [title for title in titles if len({each.get(title) for each in known}) > 1]
    limited = (metric_of(key) for arm in arms if arm.config for key in arm.config.gates.fixed_limits)
    cached = ["prefix_hit_rate"] if any(arm.metrics.get("prefix_hit_rate") for arm in arms) else []
    wanted = dict.fromkeys((*_PAGE_FIGURES, *cached, *more_figures, *limited))
    keys = [key for key in wanted if any(arm.metrics.get(key) is not None for arm in arms)]
    has_gates = any(arm.gates != NONE_SET for arm in arms)
    rows = [
        Row(
            arm.name,
            [*(figure(arm.figures.get(key)) for key in keys), *(own.get(t) or "-" for t in varied)],
            arm.gates if has_gates else None,
            arm.badge,
            arm.job,
        )
        for arm, own in zip(arms, settings, strict=True)
    ]
    return Table(subject, [*map(label_of, keys), *varied], rows)


def arms_sheet(arms: Sequence[Arm]) -> list[list[Cell]]:
    """Unrounded, and without the columns that no row fills."""
    rows: list[dict[str, Cell]] = [
        {
            "name": arm.name,
            **{title: _settings(arm).get(title) for title in ("arm", "draft", "draft KV", "graphs")},
            **{label_of(key): arm.metrics.get(key) for key in _SHEET_FIGURES},
            "gates": None if arm.gates == NONE_SET else arm.gates.text,
        }
        for arm in arms
    ]
    headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
    return [[*headers], *([row[header] for header in headers] for row in rows)]


def _settings(arm: Arm) -> dict[str, str]:
    """Empty where the engine's own are not known."""
    config = arm.config
    if (
        not config
        or config.backend.url
        or config.backend.base == "stock"
        or "output_tok_s" not in arm.metrics
    ):
        return {}
    draft, has_draft = config.draft, config.draft.name != "none"
    head = (draft.path or draft.name).rpartition("/")[2]
    return {
        "arm": config.arm.name,
        "draft": f"{head} x{draft.shown_length}" if has_draft else "none",
        **({"draft KV": draft.kv} if draft.has_a_head and config.backend.name == "builtin" else {}),
        "graphs": graph_list(config.graphs),
    }
