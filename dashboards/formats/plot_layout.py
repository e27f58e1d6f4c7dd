"""Where a plot's marks go, in per cent of its area. So it fits any width while its text keeps its size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from servetune.dashboards.base.chart import Plot, Point, Series
from servetune.dashboards.formats.scales import Scale, scale_of

_MOST_X_LABELS, _MOST_Y_LABELS = 10, 40
_BAR_SHARE = 0.7  # of its slot
_LABEL_WIDTH, _LABEL_HEIGHT = 19, 8  # the room that a point's label takes on a phone

Place = tuple[float, float]


@dataclass(frozen=True)
class Placed:
    point: Point
    at: Place
    interval: tuple[Place, Place] | None
    bar: tuple[float, float, float, float]  # left, top, width and height
    has_room: bool  # for its label


@dataclass(frozen=True)
class Layout:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_sideways: bool  # its categories are rows
    marks: list[tuple[Series, list[Placed], list[tuple[Place, Place]]]]  # with the lines that join them

    @property
    def label_width(self) -> int:
        return max(len(label) for _, label in self.y_ticks)


def lay_out(plot: Plot) -> Layout:
    is_sideways = plot.y.scale == "category"
    points = [point for series in plot.series for point in series.points]
    bounds = [bound for point in points for bound in point.interval or ()]
    x = scale_of(plot.x, [*(point.x for point in points), *(bounds if is_sideways else ())], _MOST_X_LABELS)
    y = scale_of(plot.y, [*(point.y for point in points), *(() if is_sideways else bounds)], _MOST_Y_LABELS)
    area, labelled = _Area(x, y, is_sideways), list[Place]()
    marks = []
    for series in reversed(plot.series):  # the topmost series has the first claim to room for its labels
        placed = [area.placed(point, labelled) for point in series.points]
        marks.append((series, placed, list(_joints(series, [each.at for each in placed]))))
    x_ticks = [(round(100 * at, 2), label) for at, label in x.ticks]
    y_ticks = [(area.down(at), label) for at, label in y.ticks]
    return Layout(x_ticks, y_ticks, is_sideways, marks[::-1])


@dataclass(frozen=True)
class _Area:
    x: Scale
    y: Scale
    is_sideways: bool

    def down(self, share: float) -> float:
        """Values rise from the bottom, and rows are listed from the top."""
        return round(100 * (share if self.is_sideways else 1 - share), 2)

    def place(self, x: float | str, y: float | str) -> Place:
        return round(100 * self.x.at(x), 2), self.down(self.y.at(y))

    def placed(self, point: Point, labelled: list[Place]) -> Placed:
        left, top = at = self.place(point.x, point.y)
        interval = None
        if point.interval:
            low, high = ((end, point.y) if self.is_sideways else (point.x, end) for end in point.interval)
            interval = self.place(*low), self.place(*high)
        width = round(100 * _BAR_SHARE * (self.y if self.is_sideways else self.x).slot, 2)
        bar = (
            (0, top - width / 2, left, width)
            if self.is_sideways
            else (left - width / 2, top, width, 100 - top)
        )
        has_room = point.label is not None and not any(_overlap(at, other) for other in labelled)
        if has_room:
            labelled.append(at)
        return Placed(point, at, interval, bar, has_room)


def _overlap(one: Place, other: Place) -> bool:
    return abs(one[0] - other[0]) < _LABEL_WIDTH and abs(one[1] - other[1]) < _LABEL_HEIGHT


def _joints(series: Series, places: Sequence[Place]) -> Iterator[tuple[Place, Place]]:
    if series.mark == "steps" and places:
        for start, end in pairwise([*places, (100, places[-1][1])]):
            corner = end[0], start[1]
            yield from ((start, corner), (corner, end))
    elif series.is_joined or series.mark == "line":
        yield from pairwise(places)
