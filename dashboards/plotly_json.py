"""What charts are made of, as Plotly's JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

BLUE, ORANGE, GREEN, GREY = "#2563a8", "#d9730d", "#1f8a5b", "#8a94a0"
Axis = Mapping[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: dict[str, Any]
    is_wide: bool = False


def plotly_figure(traces: Sequence[Mapping[str, Any]], x: Axis, y: Axis, **more: Any) -> Any:
    def axis(options: Axis) -> dict[str, Any]:
        return {"automargin": True, "gridcolor": "#e8ebef", **options, "title": {"text": options["title"]}}

    layout = {
        **{"xaxis": axis(x), "yaxis": axis(y), "height": 300, "margin": {"l": 10, "r": 10, "t": 28, "b": 10}},
        **{"showlegend": len(traces) > 1, "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"}},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2530"},
    }
    return {"data": list(traces), "layout": layout | more}


def scatter(
    name: str, x: Sequence[Any], y: Sequence[Any], colour: str, symbol: str = "circle", **more: Any
) -> Any:
    marker = {"color": colour, "size": 9, "symbol": symbol}
    return {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker} | more


def bars(x: Sequence[Any], y: Sequence[Any], colour: str = BLUE, **more: Any) -> Any:
    return {"type": "bar", "x": x, "y": y, "marker": {"color": colour}} | more


def error_bars(values: Sequence[float], intervals: Sequence[Sequence[float] | None]) -> dict[str, Any]:
    bounds = [(value, *(found or (value, value))) for value, found in zip(values, intervals, strict=True)]
    return {
        "array": [high - v for v, _, high in bounds],
        "arrayminus": [v - low for v, low, _ in bounds],
        "color": GREY,
    }
