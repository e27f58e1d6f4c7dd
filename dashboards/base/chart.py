"""A chart as data: what is drawn against which axes, with nothing of how."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Colour = Literal["blue", "orange", "green", "grey", "purple", "red", "teal", "brown"]
# A rule is a vertical line at a point's x, and a level a horizontal one at its y. Steps hold each value
# until the next, and a line only joins its points.
Mark = Literal["bar", "dot", "cross", "diamond", "steps", "line", "rule", "level"]


@dataclass(frozen=True)
class Axis:
    title: str
    scale: Literal["linear", "log", "whole", "category"] = "linear"
    from_zero: bool = False
    is_share: bool = False
    names: dict[float, str] = field(default_factory=dict)  # for ticks that are not shown as their number


@dataclass(frozen=True)
class Point:
    x: float | str
    y: float | str
    hover: str
    label: str | None = None  # beside the point, where there is room
    interval: tuple[float, float] | None = None  # along the axis that is not one of categories


@dataclass(frozen=True)
class Series:
    name: str
    mark: Mark
    colour: Colour
    points: Sequence[Point]
    is_joined: bool = False  # its marks lie on a line


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    series: Sequence[Series]
    title: str | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    plots: Sequence[Plot]  # they share a legend
    has_legend: bool = True

    @property
    def legend(self) -> list[Series]:
        drawn = {series.name: series for plot in self.plots for series in plot.series if series.points}
        return list(drawn.values()) if self.has_legend else []
