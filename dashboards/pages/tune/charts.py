"""The charts of a search."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import cycle
from typing import get_args

from servetune.dashboards.base.chart import Axis, Chart, Colour, Plot, Point, Series
from servetune.dashboards.base.numbers import counted, figure, label_of
from servetune.dashboards.pages.tune.precision import precision_chart
from servetune.dashboards.pages.tune.trials import in_a_sentence, named_trials
from servetune.dashboards.sections.capacity import capacity_charts
from servetune.dashboards.sections.charts import batches_chart, serving_charts, tiles_chart
from servetune.dashboards.sections.front import Contender, front_chart
from servetune.tuner.trials.results.tuning import DEFAULT_TRIAL, ScoredTrial, TuneResult
from servetune.tuner.trials.settings import as_shown

_ON_OUR_RUNTIME = " Measured on the built-in runtime."


def charts_of(result: TuneResult) -> Iterator[Chart]:
    yield from capacity_charts(result.capacity, result.config) if result.capacity else ()
    for chart in serving_charts(result):
        yield replace(chart, caption=f"Of {in_a_sentence(result.described_trial)}. {chart.caption}")
    if not result.steps and result.environment.shortlist:
        remark = "Counted on the built-in runtime, under the default config."
        yield from batches_chart(result.graphs.histogram, result.served_config.graphs, remark)
    yield from precision_chart(result)
    yield from _schedule(result)
    yield from tiles_chart(result.tiles, result.copy_gb_s)
    current = {name: trial for name, trial in named_trials(result).items() if not trial.stale}
    scored = {name: trial for name, trial in current.items() if isinstance(trial, ScoredTrial)}
    if len(scored) < 2:
        return
    yield from _front(result, scored)
    yield _history(result, scored, len(current) - len(scored))
    if result.importance:
        yield _importance(result, len(scored))


def _schedule(result: TuneResult) -> Iterator[Chart]:
    found = result.schedule
    if not found:
        return
    series = []
    step_ms = {
        length: {size: max(ms, found.host_ms.get(size, 0)) for size, ms in by_size.items()}
        for length, by_size in found.step_ms.items()
    }
    for (length, tokens), colour in zip(found.tokens_per_step.items(), cycle(get_args(Colour))):
        name, plain = counted(length, "draft"), step_ms[0]
        gains = {size: tokens * plain[size] / ms for size, ms in step_ms[length].items()}
        points = [
            Point(size, gain, f"{name} at batch {size}: {gain:.2f} times") for size, gain in gains.items()
        ]
        series.append(Series(name, "dot", colour, points, is_joined=True))
    proposed = f"It proposed {as_shown(found.proposed)}." if found.proposed else "Drafting pays at no batch."
    caption = f"The solver's model for draft {found.draft}, from measured steps and acceptance. {proposed}"
    axes = Axis("batch", "log"), Axis("decoding speed over that with no drafts", from_zero=True)
    yield Chart("Draft length by batch", caption, [Plot(*axes, series)])


def _front(result: TuneResult, trials: Mapping[str, ScoredTrial]) -> Iterator[Chart]:
    again = result.second_runs or {point.name: point for point in result.pareto}
    latest, caption = {**trials, **again}, "Each trial's single run."
    if again and result.environment.shortlist:
        latest, caption = {**again}, f"The shortlist's front, as {result.environment.backend} ran it."
    elif again:
        caption = "Each trial's latest run. A trial that reached the front ran a second time."
    elif result.environment.shortlist:
        caption += _ON_OUR_RUNTIME
    contenders = [
        Contender(
            name, trial.metrics, trial.feasible and trial.in_space, "second run" if name in again else ""
        )
        for name, trial in latest.items()
        if trial
    ]
    yield from front_chart("trial", contenders, caption)


def _history(result: TuneResult, trials: Mapping[str, ScoredTrial], unfinished: int) -> Chart:
    objective = result.objective[0]
    contending, other_load, ruled_out, best = (list[Point]() for _ in range(4))
    for name in sorted(trials, key=_number):
        trial, value = trials[name], trials[name].metrics[objective] or 0.0
        point = Point(_number(name), value, f"{name}: {figure(value)}")
        if not (trial.feasible and trial.in_space):
            ruled_out.append(point)
        elif not result.settings_of(trial).keeps_the_load:
            other_load.append(point)
        else:
            contending.append(point)
            best.append(replace(point, y=max(value, float(best[-1].y) if best else value)))
    series = [
        Series("best so far", "steps", "green", best),
        Series("may win", "dot", "blue", contending),
        Series("at another load", "diamond", "grey", other_load),
        Series("ruled out", "cross", "orange", ruled_out),
    ]
    caption = "Each trial's first run, in order."
    caption += f" {counted(unfinished, 'other')} ended early or failed." if unfinished else ""
    caption += _ON_OUR_RUNTIME if result.environment.shortlist else ""
    x = Axis("trial", "whole", names={0: DEFAULT_TRIAL} if DEFAULT_TRIAL in trials else {})
    return Chart("Search history", caption, [Plot(x, Axis(label_of(objective)), series)])


def _number(name: str) -> int:
    return 0 if name == DEFAULT_TRIAL else int(name.rpartition(" ")[2])


def _importance(result: TuneResult, trials: int) -> Chart:
    titles = {knob.name: knob.title for knob in result.knobs}
    points = [
        Point(share, titles.get(name, name.replace("_", " ")), f"{share:.0%}")
        for name, share in result.importance.items()
    ]
    axes = Axis("importance", from_zero=True, is_share=True), Axis("", "category")
    caption = f"The variation that only this knob explains. From {trials} trials, so it is rough."
    plot = Plot(*axes, [Series("importance", "bar", "blue", points)])
    return Chart("Parameter importance", caption, [plot], has_legend=False)
