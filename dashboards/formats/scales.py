"""An axis fitted to its data: where each value lies along it, and which ticks it has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from servetune.dashboards.base.chart import Axis

_TICKS = 5
_MARGIN = 0.08  # of the data's range, so that no mark lies on an edge


@dataclass(frozen=True)
class Scale:
    at: Callable[[float | str], float]  # from 0 to 1
    ticks: list[tuple[float, str]]
    slot: float = 0  # the length of one category, or of one whole number


def scale_of(axis: Axis, values: Sequence[float | str], most_categories: int) -> Scale:
    if axis.scale == "category":
        return _categories(list(dict.fromkeys(map(str, values))), most_categories)
    numbers = [float(value) for value in values]
    return _logarithmic(numbers) if axis.scale == "log" else _linear(axis, numbers)


def _categories(names: list[str], most_ticks: int) -> Scale:
    places = {name: (index + 0.5) / len(names) for index, name in enumerate(names)}
    ticks = [(places[name], name) for name in names[:: math.ceil(len(names) / most_ticks)]]
    return Scale(lambda name: places[str(name)], ticks, 1 / len(names))


def _linear(axis: Axis, values: list[float]) -> Scale:
    low, high = min(values), max(values)
    if axis.from_zero:
        low, high = min(low, 0), max(high, 0)
    is_whole = axis.scale == "whole"
    extent = abs(high) or 1 if math.isclose(low, high, rel_tol=1e-6) else high - low
    margin = max(_MARGIN * extent, 0.6 if is_whole else 0)
    start = 0 if axis.from_zero and low == 0 < high else low - margin
    end = high + margin
    step = _round_step(max((end - start) / _TICKS, 1 if is_whole else 0))
    decimals = max(0, -math.floor(math.log10(step * (100 if axis.is_share else 1)) + 1e-9))

    def at(value: float | str) -> float:
        return (float(value) - start) / (end - start)

    def label(value: float) -> str:
        return axis.names.get(value) or f"{value:,.{decimals}{'%' if axis.is_share else 'f'}}"

    marked = [n * step for n in range(math.ceil(start / step), math.floor(end / step) + 1)]
    return Scale(at, [(at(v), label(v)) for v in marked if v >= 0 or low < 0], 1 / (end - start))


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _logarithmic(values: list[float]) -> Scale:
    """It runs from one round value to another, so it has two ticks or more."""
    low, high = min(values), max(values)
    factors = (1,) if high / low > 100 else (1, 2, 5)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    round_values = [factor * 10.0**power for power in powers for factor in factors]
    start, end = max(v for v in round_values if v <= low), min(v for v in round_values if v > high)
    bottom = start / 1.6  # so that the lowest bar has a height

    def at(value: float | str) -> float:
        return math.log(float(value) / bottom) / math.log(end / bottom)

    return Scale(at, [(at(value), f"{value:,.10g}") for value in round_values if start <= value <= end])
