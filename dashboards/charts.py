"""A report's charts, as Plotly's JSON. Plotly reads markup in labels, so users' text is escaped for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from typing import Any

from servetune.dashboards.parts import Result
from servetune.dashboards.serving import METRICS

_BLUE, _ORANGE, _GREEN, _GREY = "#2563a8", "#d9730d", "#1f8a5b", "#8a94a0"
_Axis = Mapping[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: dict[str, Any]
    is_wide: bool = False


def _figure(traces: Sequence[Mapping[str, Any]], x: _Axis, y: _Axis, **more: Any) -> Any:
    def axis(options: _Axis) -> dict[str, Any]:
        return {"automargin": True, "gridcolor": "#e8ebef", **options, "title": {"text": options["title"]}}

    layout = {
        **{"xaxis": axis(x), "yaxis": axis(y), "height": 300, "margin": {"l": 10, "r": 10, "t": 28, "b": 10}},
        **{"showlegend": len(traces) > 1, "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"}},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2530"},
    }
    return {"data": list(traces), "layout": layout | more}


def _points(
    name: str, x: Sequence[Any], y: Sequence[Any], colour: str, symbol: str = "circle", **more: Any
) -> Any:
    marker = {"color": colour, "size": 9, "symbol": symbol}
    return {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker} | more


def _bars(x: Sequence[Any], y: Sequence[Any], colour: str = _BLUE, **more: Any) -> Any:
    return {"type": "bar", "x": x, "y": y, "marker": {"color": colour}} | more


def _errors(values: Sequence[float], intervals: Sequence[Sequence[float] | None]) -> dict[str, Any]:
    bounds = [(value, *(found or (value, value))) for value, found in zip(values, intervals, strict=True)]
    return {
        "array": [high - v for v, _, high in bounds],
        "arrayminus": [v - low for v, low, _ in bounds],
        "color": _GREY,
    }


def charts_of(result: Result) -> list[Chart]:
    makers = (_changes, _acceptance, _batches, _tiles, _replay, _search)
    return [chart for make in makers for chart in make(result)]


def _changes(result: Result) -> Iterator[Chart]:
    for side in result.get("sides", ())[1:]:
        changes = side["change"]
        means = [change["mean"] for change in changes.values()]
        errors = _errors(means, [(change["low"], change["high"]) for change in changes.values()])
        trace = _points("change", means, [METRICS[key] for key in changes], _BLUE, error_x=errors)
        axes = (
            {"title": "change", "tickformat": "+.1%", "rangemode": "tozero"},
            {"title": "", "autorange": "reversed"},
        )
        yield Chart(
            f"{side['name']} against {result['sides'][0]['name']}",
            "With 95% intervals.",
            _figure([trace], *axes),
        )


def _acceptance(result: Result) -> Iterator[Chart]:
    axes: tuple[_Axis, _Axis]
    acceptance = result.get("acceptance") or {}
    if sizes := acceptance.get("by_graph_size"):
        lengths = [part["length"] for part in sizes.values()]
        errors = _errors(lengths, [part["length_interval"] for part in sizes.values()])
        hover = [f"{part['rounds']:,} rounds" for part in sizes.values()]
        trace = _points("length", list(sizes), lengths, _BLUE, error_y=errors, text=hover)
        axes = (
            {"title": "graph size", "type": "category"},
            {"title": "acceptance length", "rangemode": "tozero"},
        )
        caption = "With 95% intervals. Small graphs serve the tail of a run, so the gates pair them by token."
        yield Chart("Acceptance by graph size", caption, _figure([trace], *axes))
    if shares := acceptance.get("by_position"):
        trace = _bars(list(range(1, len(shares) + 1)), shares, texttemplate="%{y:.1%}")
        axes = (
            {"title": "draft position", "type": "category"},
            {"title": "accepted", "tickformat": ".0%", "range": [0, 1]},
        )
        yield Chart(
            "Acceptance by draft position",
            "The share of rounds that accept each draft.",
            _figure([trace], *axes),
        )


def padding_of(histogram: Mapping[int, int], graphs: Result) -> tuple[dict[int, int], int]:
    """Padding rows by live batch, over all its steps; and the steps that have no graph."""
    wasted, eager = {}, 0
    for batch, steps in histogram.items():
        size = next(
            (s for s in graphs["batch_sizes"] if s == batch or (s > batch and graphs["padding"])), None
        )
        wasted[batch], eager = steps * ((size or batch) - batch), eager + steps * (size is None)
    return wasted, eager


def _batches(result: Result) -> Iterator[Chart]:
    counts = (
        result["steps"]["decode_by_batch"] if "steps" in result else result.get("graphs", {}).get("histogram")
    )
    if not counts:
        return
    histogram = {int(batch): steps for batch, steps in counts.items()}
    graphs = (result.get("best") or result["config"])["graphs"]
    wasted, eager = padding_of(histogram, graphs)
    live = sum(batch * steps for batch, steps in histogram.items())
    traces = [
        _bars(list(histogram), list(histogram.values()), name="steps"),
        _points(
            "padding rows", [b for b in wasted if wasted[b]], list(filter(None, wasted.values())), _ORANGE
        ),
        _points(
            "captured size", graphs["batch_sizes"], [1] * len(graphs["batch_sizes"]), _GREEN, "triangle-up"
        ),
    ]
    line = {"color": _GREEN, "width": 1, "dash": "dot"}
    marks = [
        {"type": "line", "x0": size, "x1": size, "y0": 0, "y1": 1, "yref": "paper", "line": line}
        for size in graphs["batch_sizes"]
    ]
    caption = (
        f"Padding takes {sum(wasted.values()) / (live + sum(wasted.values())):.1%} of all decode rows, "
        f"and {eager / sum(histogram.values()):.1%} of the steps have no graph."
        + " Counted on the built-in runtime, under the default config."
        * ("steps" not in result)
    )
    axes = {"title": "live batch"}, {"title": "count", "type": "log", "dtick": 1}
    yield Chart("Decode batches and captured sizes", caption, _figure(traces, *axes, shapes=marks))


def _tiles(result: Result) -> Iterator[Chart]:
    if not (tiles := result.get("tiles")):
        return
    tiles = sorted(tiles, key=lambda found: (found["shape"]["n"], found["matrix"], found["shape"]["m"]))
    labels = [[found["matrix"] for found in tiles], [f"M={found['shape']['m']}" for found in tiles]]
    traces = [
        _points("default tile", labels, [found["default_us"] for found in tiles], _GREY),
        _points("tuned tile", labels, [found["tuned_us"] for found in tiles], _BLUE),
    ]
    caption = "Each GEMM alone, under graph replay."
    if bandwidth := result.get("copy_gb_s"):
        floors = [found["read_bytes"] / bandwidth / 1e3 for found in tiles]
        traces.append(_points("floor", labels, floors, _GREEN, "diamond"))
        caption += (
            f" The floor is modelled: its weights' bytes at the measured {bandwidth:,.0f} GB/s of a copy."
        )
    figure = _figure(traces, {"title": ""}, {"title": "microseconds", "rangemode": "tozero"}, height=340)
    yield Chart("Tiles against the floor", caption, figure, is_wide=True)


def _replay(result: Result) -> Iterator[Chart]:
    if replays := result.get("replay_ms"):
        traces = [
            {
                "type": "scatter",
                "name": name,
                "x": list(replays),
                "y": [times[name] for times in replays.values()],
            }
            for name in next(iter(replays.values()))
        ]
        figure = _figure(
            traces, {"title": "M", "type": "category"}, {"title": "milliseconds", "type": "log"}, height=400
        )
        yield Chart("All GEMMs of a step", "The floor is modelled.", figure, is_wide=True)


def _search(result: Result) -> Iterator[Chart]:
    trials = [(number, trial) for number, trial in enumerate(result.get("trials", ())) if "metrics" in trial]
    if len(trials) < 2:
        return
    where = " Measured on the built-in runtime." * ("shortlist" in result["environment"])
    named = [(trial["name"], trial["metrics"], trial["feasible"]) for _, trial in trials]
    yield from front_chart(named, [(point["config"], point["metrics"]) for point in result["pareto"]], where)
    objective = result["objective"][0]
    traces = [
        _points(name, [n for n, _ in some], [t["metrics"][objective] for _, t in some], colour, symbol)
        for name, colour, symbol, feasible in (
            ("passes", _BLUE, "circle", True),
            ("fails a gate", _ORANGE, "x", False),
        )
        if (some := [(number, trial) for number, trial in trials if trial["feasible"] == feasible])
    ]
    if passing := [(number, trial["metrics"][objective]) for number, trial in trials if trial["feasible"]]:
        best = list(accumulate((value for _, value in passing), max))
        line = {"shape": "hv", "color": _GREEN}
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": "best so far",
                "x": [n for n, _ in passing],
                "y": best,
                "line": line,
            }
        )
    label = METRICS.get(objective, "output tokens/s for each GPU")
    unfinished = len(result["trials"]) - len(trials)
    caption = (
        f"Single runs, in order.{f' {unfinished} more were pruned or failed.' * bool(unfinished)}{where}"
    )
    yield Chart("Search history", caption, _figure(traces, {"title": "trial"}, {"title": label}))
    if shares := result["importance"]:
        trace = _bars(list(shares.values()), [name.replace("_", " ") for name in shares], orientation="h")
        axes = {"title": "importance", "tickformat": ".0%"}, {"title": "", "autorange": "reversed"}
        caption = f"PED-ANOVA: what sets the best trials apart. From {len(trials)} trials, so it is rough."
        yield Chart("Parameter importance", caption, _figure([trace], *axes))


def front_chart(
    runs: Sequence[tuple[str, Result, bool]], confirmed: Sequence[tuple[str, Result]] = (), remark: str = ""
) -> Iterator[Chart]:
    """`runs` holds names, metrics and whether the gates passed. `confirmed` is a front that ran again."""

    def trace(name: str, points: Sequence[tuple[str, Result]], colour: str, symbol: str = "circle") -> Any:
        x, y = ([metrics[key] for _, metrics in points] for key in ("user_tok_s", "output_tok_s_per_gpu"))
        return _points(name, x, y, colour, symbol, text=[escape(label, quote=False) for label, _ in points])

    passing, failing = (
        [(name, metrics) for name, metrics, passed in runs if passed == wanted and metrics.get("user_tok_s")]
        for wanted in (True, False)
    )
    if len(passing) + len(failing) < 2:
        return
    front: list[tuple[str, Result]] = []
    for point in sorted(passing, key=lambda point: -point[1]["output_tok_s_per_gpu"]):
        if not front or point[1]["user_tok_s"] > front[-1][1]["user_tok_s"]:
            front.append(point)
    traces = [
        trace("passes", passing, _BLUE),
        *([trace("fails a gate", failing, _ORANGE, "x")] if failing else []),
        trace("front", confirmed or front, _GREEN, "diamond") | {"mode": "lines+markers"},
    ]
    caption = f"Single runs.{remark}" + " The front's points ran a second time." * bool(confirmed)
    axes = {"title": "tokens/s for each user"}, {"title": "output tokens/s for each GPU"}
    yield Chart("Pareto front", caption, _figure(traces, *axes))
