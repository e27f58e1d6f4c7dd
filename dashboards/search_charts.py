"""The charts of a search. Plotly reads markup in labels, so users' text is escaped for it."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import accumulate
from typing import Any

from servetune.dashboards.plotly_json import BLUE, GREEN, ORANGE, Chart, bars, plotly_figure, scatter
from servetune.dashboards.serving import METRICS
from servetune.tuner.trials.results.tuning import ScoredTrial, TuneResult


def search_charts(result: TuneResult) -> Iterator[Chart]:
    current = [trial for trial in result.trials if not trial.stale]
    trials = [(number, trial) for number, trial in enumerate(current) if isinstance(trial, ScoredTrial)]
    if len(trials) < 2:
        return
    where = " Measured on the built-in runtime." if result.environment.shortlist else ""
    named = [(trial.name, trial.metrics, trial.feasible) for _, trial in trials]
    yield from front_chart(named, [(point.config, point.metrics) for point in result.pareto], where)
    unfinished = (
        f" {len(current) - len(trials)} more were pruned or failed." if len(current) > len(trials) else ""
    )
    yield _history(trials, result.objective[0], f"Single runs, in order.{unfinished}{where}")
    if shares := result.importance:
        trace = bars(list(shares.values()), [name.replace("_", " ") for name in shares], orientation="h")
        axes = {"title": "importance", "tickformat": ".0%"}, {"title": "", "autorange": "reversed"}
        caption = f"The variation that only this knob explains. From {len(trials)} trials, so it is rough."
        yield Chart("Parameter importance", caption, plotly_figure([trace], *axes))


def _history(trials: Sequence[tuple[int, ScoredTrial]], objective: str, caption: str) -> Chart:
    passing, failing = (
        {number: trial.metrics[objective] or 0.0 for number, trial in trials if trial.feasible == wanted}
        for wanted in (True, False)
    )
    kinds = (("passes", passing, BLUE, "circle"), ("fails a gate", failing, ORANGE, "x"))
    traces = [scatter(name, list(some), list(some.values()), *look) for name, some, *look in kinds if some]
    if passing:
        best = list(accumulate(passing.values(), max))
        line = {"shape": "hv", "color": GREEN}
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": "best so far",
                "x": list(passing),
                "y": best,
                "line": line,
            }
        )
    label = METRICS.get(objective, "output tokens/s for each GPU")
    return Chart("Search history", caption, plotly_figure(traces, {"title": "trial"}, {"title": label}))


def front_chart(
    runs: Sequence[tuple[str, Mapping[str, Any], bool]],
    confirmed: Sequence[tuple[str, Mapping[str, Any]]] = (),
    remark: str = "",
) -> Iterator[Chart]:
    """`runs` holds names, metrics and whether the gates passed. `confirmed` is a front that ran again."""

    def trace(
        name: str, points: Sequence[tuple[str, Mapping[str, Any]]], colour: str, symbol: str = "circle"
    ) -> Any:
        x, y = ([metrics[key] for _, metrics in points] for key in ("user_tok_s", "output_tok_s_per_gpu"))
        return scatter(name, x, y, colour, symbol, text=[escape(label, quote=False) for label, _ in points])

    passing, failing = (
        [(name, metrics) for name, metrics, passed in runs if passed == wanted and metrics.get("user_tok_s")]
        for wanted in (True, False)
    )
    if len(passing) + len(failing) < 2:
        return
    front: list[tuple[str, Mapping[str, Any]]] = []
    for point in sorted(passing, key=lambda point: -point[1]["output_tok_s_per_gpu"]):
        if not front or point[1]["user_tok_s"] > front[-1][1]["user_tok_s"]:
            front.append(point)
    traces = [
        trace("passes", passing, BLUE),
        *([trace("fails a gate", failing, ORANGE, "x")] if failing else []),
        trace("front", confirmed or front, GREEN, "diamond") | {"mode": "lines+markers"},
    ]
    caption = f"Single runs.{remark}" + (" The front's points ran a second time." if confirmed else "")
    axes = {"title": "tokens/s for each user"}, {"title": "output tokens/s for each GPU"}
    yield Chart("Pareto front", caption, plotly_figure(traces, *axes))
