"""The report of `trend`."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import bounds, counted, figure, label_of
from servetune.dashboards.base.page import Cell, Decision, Findings, Row, Section, Status, Table
from servetune.dashboards.sections.context import shared_context
from servetune.tuner.trials.results.trend import (
    FEWEST_RUNS,
    Change,
    Difference,
    MetricHistory,
    Trend,
    TrendResult,
)

_MOST_POINTS, _MOST_CHARTS = 120, 16
_MOST_GROUNDS, _MOST_CHANGES, _MOST_DIFFERENCES, _LATEST_RUNS = 3, 30, 8, 10
_LONGEST_VALUE = 60


def findings(result: TrendResult, folder: Path) -> Findings:
    trend = result.trend
    span = f"{trend.runs[0].finished_at:%Y-%m-%d} to {trend.runs[-1].finished_at:%Y-%m-%d}"
    context = [f"Series {trend.series}; {counted(len(trend.runs), 'run')}, {span}; the latest ran as follows"]
    context += shared_context([(result, result.config)])
    charts = [_chart(trend, metric) for metric in list(trend.history)[:_MOST_CHARTS]]
    return Findings(context, _decision(trend), [*_changes(trend), _latest_runs(trend)], charts, _sheet(trend))


def _decision(trend: Trend) -> Decision:
    count, latest = len(trend.runs), trend.runs[-1]
    remarks = [f"The latest run failed {', '.join(latest.failed_gates)}."] if latest.failed_gates else []
    if len(trend.history) > _MOST_CHARTS:
        remarks.append(
            f"The first {_MOST_CHARTS} metrics have a chart. report.csv has all {len(trend.history)}."
        )
    if all(history.noise is None for history in trend.history.values()):
        ground = f"It takes {FEWEST_RUNS} runs to tell a change from noise."
        return Decision("plain", f"Too early to tell, with {counted(count, 'run')}", [ground, *remarks])
    # An earlier outlier has passed, but the latest may be the first run of a step.
    lasting = [change for change in trend.changes if change.kind != "outlier" or change.run == count - 1]
    if not lasting:
        ground = "No metric has a step or a drift of 1% or more that stands out from its noise."
        return Decision(
            "plain" if latest.failed_gates else "good", f"Steady over {count:,} runs", [ground, *remarks]
        )
    lasting.sort(key=lambda change: not change.is_worse or _is_undone(trend, change))
    lead = lasting[0]
    grounds = [f"Its 95% interval is {bounds(lead.size)}.", f"What differed: {_differences(trend, lead)}."]
    grounds += [f"{_sentence(trend, each)}." for each in lasting[1:_MOST_GROUNDS]]
    is_bad = lead.is_worse and not _is_undone(trend, lead)
    return Decision("bad" if is_bad else "plain", _sentence(trend, lead), [*grounds, *remarks])


def _is_undone(trend: Trend, change: Change) -> bool:
    """Later changes have made up for most of it."""
    levels = trend.history[change.metric].levels
    then, latest = levels[change.last_run], next(filter(None, reversed(levels)))
    return bool(then and math.log(latest / then) / math.log1p(change.size.mean) < -0.75)


def _sentence(trend: Trend, change: Change) -> str:
    name, size = label_of(change.metric).partition(", ")[0], change.size.mean
    name, run = name[0].upper() + name[1:], trend.name_of(change.run)
    if change.kind == "step":
        return f"{name} {'rose' if size > 0 else 'fell'} by {abs(size):.1%} at {run}"
    if change.kind == "outlier":
        return (
            f"{name} is {abs(size):.1%} {'higher' if size > 0 else 'lower'} than usual in the latest, {run}"
        )
    each = (1 + size) ** (1 / (change.last_run - change.run)) - 1
    span = f"from {run} to {trend.name_of(change.last_run)}"
    return f"{name} drifted by {size:+.1%}, or {100 * each:+.2g}% a run, {span}"


def _differences(trend: Trend, change: Change) -> str:
    def shown(value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _LONGEST_VALUE else f"…{text[-_LONGEST_VALUE:]}"

    def told(each: Difference) -> str:
        place = "" if each.run == change.last_run else f" at {trend.name_of(each.run)}"
        return f"{each.key} went from {shown(each.before)} to {shown(each.after)}{place}"

    texts, more = (
        map(told, change.differences[:_MOST_DIFFERENCES]),
        len(change.differences) - _MOST_DIFFERENCES,
    )
    listed = "; ".join([*texts, *([f"{more} more in result.json"] if more > 0 else [])])
    return listed or "nothing in the config, the versions, the model's revision or the device"


def _changes(trend: Trend) -> Iterator[Section]:
    outcomes = {True: Status("worse", "bad"), False: Status("better", "good"), None: Status("changed")}
    rows = [
        Row(
            label_of(change.metric),
            [
                change.kind,
                " to ".join(map(trend.name_of, dict.fromkeys((change.run, change.last_run)))),
                f"{change.size.mean:+.1%}",
                bounds(change.size),
                _differences(trend, change),
            ],
            outcomes[change.is_worse],
        )
        for change in trend.changes[:_MOST_CHANGES]
    ]
    table = Table("metric", ["kind", "at", "size", "95% interval", "what differed"], rows, "result")
    more = [f"result.json has all {len(trend.changes)}."] if len(trend.changes) > len(rows) else []
    if rows:
        yield Section("Changes, the latest first", [table, *more], leads=True, in_terminal=False)


def _latest_runs(trend: Trend) -> Section:
    metrics = list(trend.history)[:3]
    rows = [
        Row(
            trend.name_of(n),
            [
                f"{trend.runs[n].finished_at:%Y-%m-%d}",
                *(figure(trend.history[metric].values[n]) for metric in metrics),
                ", ".join(trend.runs[n].failed_gates) or "-",
            ],
        )
        for n in range(len(trend.runs))[::-1][:_LATEST_RUNS]
    ]
    return Section("Latest runs", [Table("run", ["date", *map(label_of, metrics), "failed gates"], rows)])


def _chart(trend: Trend, metric: str) -> Chart:
    history, size = trend.history[metric], math.ceil(len(trend.runs) / _MOST_POINTS)
    present = [n for n, value in enumerate(history.values) if value is not None]
    groups = [present[start : start + size] for start in range(0, len(present), size)]
    changes = [change for change in trend.changes if change.metric == metric][:_MOST_CHANGES]

    def marks(kind: str, values: Sequence[float | None]) -> list[Point]:
        return [
            Point(each.run + 1, values[each.run] or 0, f"{trend.name_of(each.run)}: {each.size.mean:+.1%}")
            for each in changes
            if each.kind == kind
        ]

    corners = {present[-1], *(group[0] for group in groups)}
    corners |= {n for each in changes for n in (each.run - 1, each.run, each.last_run) if n >= 0}
    level = [Point(n + 1, value, figure(value)) for n in sorted(corners) if (value := history.levels[n])]
    series = [
        Series("step", "rule", "red", marks("step", history.levels)),
        Series("runs", "dot", "blue", [_point(trend, history, group) for group in groups]),
        Series("fitted level", "line", "orange", level),
        Series("outlier", "cross", "red", marks("outlier", history.values)),
    ]
    caption = "Each point is one run." if size == 1 else f"Each point is the mean of {size} runs."
    if history.noise:
        caption += f" Its bar is a 95% interval, from this series' noise of {history.noise:.1%} between runs."
    return Chart(label_of(metric), caption, [Plot(Axis("run", "whole"), Axis(label_of(metric)), series)])


def _point(trend: Trend, history: MetricHistory, runs: Sequence[int]) -> Point:
    value, first = fmean(history.values[n] or 0 for n in runs), runs[0]
    spread = math.exp(1.96 * history.noise / math.sqrt(len(runs))) if history.noise else None
    hover = f"{'from ' * (len(runs) > 1)}{trend.name_of(first)}, {trend.runs[first].finished_at:%Y-%m-%d}"
    interval = (value / spread, value * spread) if spread else None
    return Point(fmean(runs) + 1, value, f"{hover}: {figure(value)}", interval=interval)


def _sheet(trend: Trend) -> list[list[Cell]]:
    header: list[Cell] = ["run", "label", "finished_at", "folder", "failed_gates", *trend.history]
    return [
        header,
        *(
            [
                *(n + 1, run.label, run.finished_at.isoformat(), run.folder, " ".join(run.failed_gates)),
                *(history.values[n] for history in trend.history.values()),
            ]
            for n, run in enumerate(trend.runs)
        ),
    ]
