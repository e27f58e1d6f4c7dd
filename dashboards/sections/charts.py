"""The charts of a serving run, and of tuned tiles."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import counted, figure
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.findings import AcceptanceBreakdown
from servetune.tuner.trials.results.benchmarks import TunedTile
from servetune.tuner.trials.results.serving import ServingResult

_WIDEST_LINEAR_RANGE = 50  # past this ratio of counts, the small ones would vanish


def serving_charts(result: ServingResult) -> Iterator[Chart]:
    if result.acceptance:
        yield from _acceptance(result.acceptance)
    if result.steps:
        yield from batches_chart(result.steps.decode_by_batch, result.served_config.graphs)


def _acceptance(acceptance: AcceptanceBreakdown) -> Iterator[Chart]:
    if sizes := acceptance.by_graph_size:
        points = [
            Point(
                size,
                p.length,
                f"{figure(p.length)} over {counted(p.rounds, 'round')}",
                None,
                p.length_interval,
            )
            for size, p in sizes.items()
        ]
        axes = Axis("graph size", "category"), Axis("acceptance length", from_zero=True)
        caption = "With 95% intervals. Small graphs serve the tail of a run, so the gates pair them by token."
        plot = Plot(*axes, [Series("length", "dot", "blue", points)])
        yield Chart("Acceptance by graph size", caption, [plot], has_legend=False)
    if shares := acceptance.by_position:
        points = [Point(str(n), share, f"{share:.1%}", f"{share:.1%}") for n, share in enumerate(shares, 1)]
        axes = Axis("draft position", "category"), Axis("accepted", from_zero=True, is_share=True)
        caption = "The share of rounds that accept each draft."
        plot = Plot(*axes, [Series("accepted", "bar", "blue", points)])
        yield Chart("Acceptance by draft position", caption, [plot], has_legend=False)


def padding_of(histogram: Mapping[int, int], graphs: GraphsConfig) -> tuple[dict[int, int], int]:
    """Padding rows by live batch, over all its steps; and the steps that have no graph."""
    wasted, eager = {}, 0
    for batch, steps in histogram.items():
        size = next((s for s in graphs.batch_sizes if s == batch or (s > batch and graphs.padding)), None)
        wasted[batch] = steps * (size - batch) if size else 0
        eager += 0 if size else steps
    return wasted, eager


def batches_chart(histogram: Mapping[int, int], graphs: GraphsConfig, remark: str = "") -> Iterator[Chart]:
    if not histogram:
        return
    wasted, eager = padding_of(histogram, graphs)
    padded = {batch: rows for batch, rows in wasted.items() if rows}
    reached = [size for size in graphs.batch_sizes if size <= max(histogram)]
    series = [
        Series(
            "captured size", "rule", "green", [Point(size, 1, f"graph of size {size}") for size in reached]
        ),
        Series("steps", "bar", "blue", _counts(histogram, "step")),
        Series("padding rows", "dot", "orange", _counts(padded, "padding row")),
    ]
    rows = sum(batch * steps for batch, steps in histogram.items()) + sum(padded.values())
    caption = (
        f"Padding takes {sum(padded.values()) / rows:.1%} of all decode rows, "
        f"and {eager / sum(histogram.values()):.1%} of the steps have no graph."
    )
    if larger := graphs.batch_sizes[len(reached) :]:
        caption += f" The next captured size is {larger[0]}."
    counts = [*histogram.values(), *padded.values()]
    is_wide = max(counts) > _WIDEST_LINEAR_RANGE * min(counts)
    axes = Axis("live batch", "whole"), Axis("count", "log" if is_wide else "whole", from_zero=not is_wide)
    yield Chart("Decode batches and captured sizes", f"{caption} {remark}".strip(), [Plot(*axes, series)])


def _counts(by_batch: Mapping[int, int], noun: str) -> list[Point]:
    return [
        Point(batch, count, f"batch {batch}: {counted(count, noun)}") for batch, count in by_batch.items()
    ]


def tiles_chart(tiles: Sequence[TunedTile], copy_gb_s: float | None) -> Iterator[Chart]:
    if not tiles:
        return
    ordered = sorted(tiles, key=lambda found: (found.shape.n, found.matrix, found.shape.m))
    plots = [_tiles_plot(list(some), copy_gb_s) for _, some in groupby(ordered, lambda found: found.matrix)]
    caption = "Each GEMM alone, under graph replay."
    if copy_gb_s:
        caption += (
            f" The floor is modelled: its weights' bytes at the measured {copy_gb_s:,.0f} GB/s of a copy."
        )
    yield Chart("Tiles against the floor", caption, plots)


def _tiles_plot(tiles: Sequence[TunedTile], copy_gb_s: float | None) -> Plot:
    def points(times: Sequence[float]) -> list[Point]:
        return [
            Point(str(t.shape.m), us, f"{figure(us)} microseconds")
            for t, us in zip(tiles, times, strict=True)
        ]

    series = [
        Series("default tile", "cross", "grey", points([found.default_us for found in tiles])),
        Series("tuned tile", "dot", "blue", points([found.tuned_us for found in tiles])),
    ]
    if copy_gb_s:
        floors = [found.read_bytes / copy_gb_s / 1e3 for found in tiles]
        series.append(Series("floor", "diamond", "green", points(floors)))
    return Plot(Axis("M", "category"), Axis("microseconds", from_zero=True), series, tiles[0].matrix)
