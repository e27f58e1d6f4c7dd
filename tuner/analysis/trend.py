"""A series' metrics over time, their changes, and what differed between the runs at each."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from servetune.tuner.analysis.shifts import Shift, fit
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import UNMEASURED
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.trend import (
    FEWEST_RUNS,
    Change,
    Difference,
    MetricHistory,
    SeriesRun,
    Trend,
)

_ALPHA = 0.05  # over all of a series' metrics
# Of a serving run. The others follow from these, or are too noisy to say more.
_FOLLOWED = (
    *("capacity_req_s", "cost_per_million_output_tokens", "output_tok_s", "goodput_req_s"),
    *("ttft_ms_p50", "tpot_ms_p50", "ttft_ms_p99", "tpot_ms_p99", "acceptance_length", "prefix_hit_rate"),
    *("eval_accuracy", "gsm8k_accuracy", "choice_accuracy", "logit_agreement", "memory_gb"),
)
_LOWER_IS_BETTER = re.compile(r"(^|[_/])(ms|us|cost|gb)([_/]|$)")
_HIGHER_IS_BETTER = re.compile("tok_s|req_s|acceptance|accuracy|agreement|hit_rate")
_NO_CAUSE = ("format", "home", "out", "device", "gates", *UNMEASURED)


def trend_of(
    series: str,
    runs: list[SeriesRun],
    metrics: Sequence[Metrics],
    details_of: Callable[[int], Mapping[str, Any]],
) -> Trend:
    """`details_of` gives a run's command, config and environment."""
    present = dict.fromkeys(name for run in metrics for name, value in run.items() if value and value > 0)
    names = [name for name in _FOLLOWED if name in present] or list(present)
    history, changes = {}, []
    for name in names:
        values = {
            n: value
            for n, run in enumerate(metrics)
            if (value := run.get(name)) is not None and math.isfinite(value)
        }
        places = list(values)
        found = fit(list(values.values()), _ALPHA / len(names)) if len(values) >= FEWEST_RUNS else None
        levels = dict(zip(places, found.levels.tolist(), strict=True)) if found else {}
        history[name] = MetricHistory(
            values=[values.get(n) for n in range(len(runs))],
            levels=[levels.get(n) for n in range(len(runs))],
            noise=found.noise if found else None,
        )
        changes += [
            Change(
                metric=name,
                kind=shift.kind,
                run=places[shift.first],
                last_run=places[shift.last],
                size=shift.size,
                is_worse=_is_worse(name, shift.size.mean),
                differences=_differences(shift, places, details_of),
            )
            for shift in (found.shifts if found else ())
        ]
    return Trend(
        series=series, runs=runs, history=history, changes=sorted(changes, key=lambda c: -c.last_run)
    )


def _is_worse(metric: str, change: float) -> bool | None:
    if _LOWER_IS_BETTER.search(metric):
        return change > 0
    return change < 0 if _HIGHER_IS_BETTER.search(metric) else None


def _differences(
    shift: Shift, places: Sequence[int], details_of: Callable[[int], Mapping[str, Any]]
) -> list[Difference]:
    def between(earlier: int, later: int) -> list[Difference]:
        if earlier < 0 or later >= len(places):
            return []
        before, after = (_conditions(details_of(places[n])) for n in (earlier, later))
        pairs = ((key, before.get(key), after.get(key)) for key in before | after)
        return [Difference(run=places[later], key=key, before=a, after=b) for key, a, b in pairs if a != b]

    first = shift.first
    if shift.kind == "drift":
        return between(first, shift.last)
    found = between(first - 1, first)
    if found or shift.kind == "outlier":
        return found
    return between(first - 2, first - 1) + between(first, first + 1)  # noise can move a step by a run


def _conditions(details: Mapping[str, Any]) -> dict[str, Any]:
    environment, unused = details["environment"], (*_NO_CAUSE, *["search"] * (details["command"] != "tune"))
    return {
        "command": details["command"],
        "device": environment["device"],
        **flatten({key: value for key, value in details["config"].items() if key not in unused}),
        **{f"version of {name}": version for name, version in environment["versions"].items()},
        **{f"${name}": value for name, value in environment.get("server_variables", {}).items()},
    }
