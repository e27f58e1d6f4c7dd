"""Which charts a result has, and those of its runs and benchmarks."""

from collections.abc import Iterator, Mapping, Sequence

from servetune.dashboards.plotly_json import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Axis,
    Chart,
    bars,
    error_bars,
    plotly_figure,
    scatter,
)
from servetune.dashboards.search_charts import search_charts
from servetune.dashboards.serving import METRICS
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.findings import AcceptanceBreakdown
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.benchmarks import GemmBenchResult, TunedTile
from servetune.tuner.trials.results.serving import CompareResult, ServingResult
from servetune.tuner.trials.results.tuning import TuneResult


def charts_of(result: Result) -> list[Chart]:
    charts: list[Chart] = []
    if isinstance(result, CompareResult):
        charts += _changes(result)
    if isinstance(result, ServingResult):
        charts += [*_acceptance(result.acceptance), *_batches(result)]
    if isinstance(result, TuneResult | GemmBenchResult):
        charts += _tiles(result.tiles, result.copy_gb_s)
    if isinstance(result, GemmBenchResult):
        charts += _replay(result)
    if isinstance(result, TuneResult):
        charts += search_charts(result)
    return charts


def _changes(result: CompareResult) -> Iterator[Chart]:
    for side in result.sides[1:]:
        changes = side.change
        means = [change.mean for change in changes.values()]
        errors = error_bars(means, [(change.low, change.high) for change in changes.values()])
        trace = scatter("change", means, [METRICS[key] for key in changes], BLUE, error_x=errors)
        axes = (
            {"title": "change", "tickformat": "+.1%", "rangemode": "tozero"},
            {"title": "", "autorange": "reversed"},
        )
        yield Chart(
            f"{side.name} against {result.sides[0].name}",
            "With 95% intervals.",
            plotly_figure([trace], *axes),
        )


def _acceptance(acceptance: AcceptanceBreakdown | None) -> Iterator[Chart]:
    axes: tuple[Axis, Axis]
    if not acceptance:
        return
    if sizes := acceptance.by_graph_size:
        lengths = [part.length for part in sizes.values()]
        errors = error_bars(lengths, [part.length_interval for part in sizes.values()])
        hover = [f"{part.rounds:,} rounds" for part in sizes.values()]
        trace = scatter("length", list(sizes), lengths, BLUE, error_y=errors, text=hover)
        axes = (
            {"title": "graph size", "type": "category"},
            {"title": "acceptance length", "rangemode": "tozero"},
        )
        caption = "With 95% intervals. Small graphs serve the tail of a run, so the gates pair them by token."
        yield Chart("Acceptance by graph size", caption, plotly_figure([trace], *axes))
    if shares := acceptance.by_position:
        trace = bars(list(range(1, len(shares) + 1)), shares, texttemplate="%{y:.1%}")
        axes = (
            {"title": "draft position", "type": "category"},
            {"title": "accepted", "tickformat": ".0%", "range": [0, 1]},
        )
        yield Chart(
            "Acceptance by draft position",
            "The share of rounds that accept each draft.",
            plotly_figure([trace], *axes),
        )


def padding_of(histogram: Mapping[int, int], graphs: GraphsConfig) -> tuple[dict[int, int], int]:
    """Padding rows by live batch, over all its steps; and the steps that have no graph."""
    wasted, eager = {}, 0
    for batch, steps in histogram.items():
        size = next((s for s in graphs.batch_sizes if s == batch or (s > batch and graphs.padding)), None)
        wasted[batch] = steps * (size - batch) if size else 0
        eager += 0 if size else steps
    return wasted, eager


def _batches(result: ServingResult) -> Iterator[Chart]:
    of_the_default = result.graphs.histogram if isinstance(result, TuneResult) else {}
    histogram = result.steps.decode_by_batch if result.steps else of_the_default
    if not histogram:
        return
    graphs = result.served_config.graphs
    wasted, eager = padding_of(histogram, graphs)
    live = sum(batch * steps for batch, steps in histogram.items())
    traces = [
        bars(list(histogram), list(histogram.values()), name="steps"),
        scatter(
            "padding rows", [b for b in wasted if wasted[b]], list(filter(None, wasted.values())), ORANGE
        ),
        scatter("captured size", graphs.batch_sizes, [1] * len(graphs.batch_sizes), GREEN, "triangle-up"),
    ]
    line = {"color": GREEN, "width": 1, "dash": "dot"}
    marks = [
        {"type": "line", "x0": size, "x1": size, "y0": 0, "y1": 1, "yref": "paper", "line": line}
        for size in graphs.batch_sizes
    ]
    caption = (
        f"Padding takes {sum(wasted.values()) / (live + sum(wasted.values())):.1%} of all decode rows, "
        f"and {eager / sum(histogram.values()):.1%} of the steps have no graph."
    )
    if not result.steps:
        caption += " Counted on the built-in runtime, under the default config."
    axes = {"title": "live batch"}, {"title": "count", "type": "log", "dtick": 1}
    yield Chart("Decode batches and captured sizes", caption, plotly_figure(traces, *axes, shapes=marks))


def _tiles(tiles: Sequence[TunedTile], bandwidth: float | None) -> Iterator[Chart]:
    if not tiles:
        return
    tiles = sorted(tiles, key=lambda found: (found.shape.n, found.matrix, found.shape.m))
    labels = [[found.matrix for found in tiles], [f"M={found.shape.m}" for found in tiles]]
    traces = [
        scatter("default tile", labels, [found.default_us for found in tiles], GREY),
        scatter("tuned tile", labels, [found.tuned_us for found in tiles], BLUE),
    ]
    caption = "Each GEMM alone, under graph replay."
    if bandwidth:
        floors = [found.read_bytes / bandwidth / 1e3 for found in tiles]
        traces.append(scatter("floor", labels, floors, GREEN, "diamond"))
        caption += (
            f" The floor is modelled: its weights' bytes at the measured {bandwidth:,.0f} GB/s of a copy."
        )
    figure = plotly_figure(
        traces, {"title": ""}, {"title": "microseconds", "rangemode": "tozero"}, height=340
    )
    yield Chart("Tiles against the floor", caption, figure, is_wide=True)


def _replay(result: GemmBenchResult) -> Iterator[Chart]:
    if replays := result.replay_ms:
        traces = [
            {
                "type": "scatter",
                "name": name,
                "x": list(map(str, replays)),
                "y": [times[name] for times in replays.values()],
            }
            for name in next(iter(replays.values()))
        ]
        figure = plotly_figure(
            traces, {"title": "M", "type": "category"}, {"title": "milliseconds", "type": "log"}, height=400
        )
        yield Chart("All GEMMs of a step", "The floor is modelled.", figure, is_wide=True)
