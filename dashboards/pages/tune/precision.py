"""The precisions of a search: their speed, their accuracy, and what the gate cost."""

from collections.abc import Iterator

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import figure, label_of
from servetune.dashboards.base.page import Row, Section, Table
from servetune.dashboards.sections.gates import metric_of, status_of
from servetune.tuner.trials.results.tuning import JudgedPrecision, ScoredTrial, TuneResult
from servetune.tuner.trials.settings import as_shown


def _name(precision: JudgedPrecision) -> str:
    return ", ".join(f"{key}={as_shown(value)}" for key, value in precision.settings.items())


def _values(precision: JudgedPrecision) -> str:
    return ", ".join(map(as_shown, precision.settings.values()))


def cost_of_the_gate(result: TuneResult) -> list[str]:
    found = result.precision
    if not found or found.gate_cost is None:
        return []
    fastest = max(found.judged, key=lambda precision: precision.speed)
    if fastest.passed:
        return [f"The accuracy gate cost no speed: the fastest precision, {_name(fastest)}, passes it."]
    best = max((each for each in found.judged if each.passed), key=lambda precision: precision.speed)
    return [
        f"The accuracy gate cost {found.gate_cost:.1%} of the speed: {_name(fastest)} is fastest, but fails "
        f"it, and {_name(best)} is the fastest that passes. Each ran once, before any tuning."
    ]


def precision_section(result: TuneResult) -> Iterator[Section]:
    if not result.precision:
        return
    judged = result.precision.judged
    measured = {trial.name: trial.metrics for trial in result.trials if isinstance(trial, ScoredTrial)}
    gated = [metric_of(gate.name) for each in judged for gate in each.gates if gate.is_a_test]
    has_an_eval = any("eval_accuracy" in metrics for metrics in measured.values())
    metrics = list(dict.fromkeys(gated + ["eval_accuracy"] * has_an_eval))
    rows = [
        Row(
            _values(each),
            [each.trial, figure(each.speed), *(figure(measured[each.trial].get(name)) for name in metrics)],
            status_of(each.gates),
        )
        for each in judged
    ]
    columns = ["judged in", label_of(result.objective[0]), *map(label_of, metrics)]
    table = Table(", ".join(judged[0].settings), columns, rows, "accuracy gates")
    yield Section("Precision", [table], leads=True)


def precision_chart(result: TuneResult) -> Iterator[Chart]:
    judged = result.precision.judged if result.precision else []
    plots = []
    for name in dict.fromkeys(gate.name for each in judged for gate in each.gates if gate.is_a_test):
        passing, failing, limits = (list[Point]() for _ in range(3))
        for each in judged:
            for gate in (gate for gate in each.gates if gate.name == name and gate.value is not None):
                hover = f"{_name(each)}: {figure(gate.value)} at {figure(each.speed)}"
                (passing if each.passed else failing).append(
                    Point(gate.value or 0, each.speed, hover, _values(each))
                )
                limits.append(Point(gate.limit, each.speed, f"{name}: at least {figure(gate.limit)}"))
        if not limits:
            continue
        series = [
            Series("passes", "dot", "blue", passing),
            Series("fails", "cross", "orange", failing),
            Series("gate", "rule", "red", limits[:1]),
        ]
        speed = Axis(label_of(result.objective[0]), from_zero=True)
        plots.append(Plot(Axis(label_of(metric_of(name)), is_share=True), speed, series, name))
    if plots:
        yield Chart("Speed against accuracy", "Each precision's first trial, before any tuning.", plots)
