"""A capacity in words, its curve as a table, and its charts."""

import math
from collections.abc import Callable, Iterator

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import counted, figure, label_of
from servetune.dashboards.base.page import Row, Section, Status, Table
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.results.capacity import BACKLOG, Capacity, CurvePoint

_LIMITS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "latency_ms": "latency"}
_RATE = Axis("arrivals a second")
_WIDEST_LINEAR_RANGE = 20  # an overloaded rate's latency would flatten the others


def money(amount: float) -> str:
    """In the currency of cost.gpu_hour, which has no name."""
    return f"{amount:,.2f}" if abs(amount) >= 1 or not amount else f"{amount:.3g}"


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def answer(capacity: Capacity, config: Config) -> Iterator[str]:
    """For one that has a rate."""
    assert capacity.rate
    assert capacity.low
    limits = " and ".join(f"{_LIMITS[name]} within {ms:g} ms" for name, ms in config.goodput if ms)
    rate = f"at least {rate_text(capacity.rate)} requests/s"
    if capacity.high:
        bounds = f"95% interval {rate_text(capacity.low)} to {rate_text(capacity.high)}"
        rate = f"up to {rate_text(capacity.rate)} requests/s ({bounds})"
    yield f"{100 * capacity.attainment:g}% of the requests have {limits} at {rate}."
    if capacity.binding:
        yield _binding(capacity.binding, config)
    yield from _sizes(capacity, config.capacity.demand, config.cost.gpu_hour)
    if config.backend.name == "builtin":
        yield "This is the engine alone. Its server may hold less, so size replicas with backend=servetune."


def _sizes(capacity: Capacity, demand: float | None, price: float | None) -> Iterator[str]:
    if demand and capacity.replicas and capacity.low:
        gpus, cautious = capacity.replicas * capacity.gpus, math.ceil(demand / capacity.low)
        needs = f"{counted(capacity.replicas, 'replica')} on {counted(gpus, 'GPU')}"
        needs += "" if price is None else f", for {money(gpus * price)} an hour"
        more = f" At the interval's low end it needs {cautious:,}." if cautious > capacity.replicas else ""
        yield f"A demand of {demand:,g} requests/s needs {needs}.{more}"
    if (cost := capacity.cost_per_million_output_tokens) is not None:
        basis = f"{counted(capacity.gpus, 'GPU')} at {price:g} an hour each"
        yield f"A million output tokens cost {money(cost)} at that rate, with {basis}."
    inputs = {"capacity.demand for replicas": demand, "cost.gpu_hour for the cost": price}
    if unset := [text for text, value in inputs.items() if value is None]:
        yield f"Set {' and '.join(unset)}."


def _binding(name: str, config: Config) -> str:
    if name == BACKLOG:
        return "Throughput binds: above that rate the backlog grows, before requests begin to miss a limit."
    if name in _LIMITS:
        return f"The limit on {_LIMITS[name]} binds (goodput.{name}={dict(config.goodput)[name]:g})."
    return "Failed requests bind: above that rate the server refuses or drops too many."


def curve_section(capacity: Capacity, leads: bool = False) -> Section:
    names = list(capacity.curve[0].percentile_ms)
    rows = [
        Row(
            f"{point.rate:g}",
            [
                f"{point.attainment:.1%}",
                *(figure(point.percentile_ms[name]) for name in names),
                figure(point.plain().get("output_tok_s")),
                figure(point.requests),
            ],
            _outcome(point),
        )
        for point in capacity.curve
    ]
    headers = ["good", *(_percentile(name, capacity) for name in names), label_of("output_tok_s"), "requests"]
    remark = "Misses come in bursts, so a single run may hold above the capacity, or miss below it."
    return Section("Rates that were tried", [Table("requests/s", headers, rows, "result"), remark], leads)


def _outcome(point: CurvePoint) -> Status:
    if point.holds:
        return Status("holds", "good")
    return Status(
        "stopped early" if point.stopped_early else "backlog grows" if point.backlog_grew else "misses"
    )


def _percentile(limit: str, capacity: Capacity) -> str:
    return f"{_LIMITS[limit]} p{100 * capacity.attainment:g}, ms"


def capacity_charts(capacity: Capacity, config: Config) -> Iterator[Chart]:
    share = Axis("good requests", is_share=True)
    plot = _against_rate(
        capacity, share, lambda point: point.attainment, capacity.attainment, "{:.1%}".format
    )
    yield Chart("Attainment against rate", "The share of requests that keep all their limits.", [plot])
    plots = []
    for name, limit in ((name, limit) for name, limit in config.goodput if limit):
        values = [limit, *filter(None, (point.percentile_ms[name] for point in capacity.curve))]
        is_wide = max(values) > _WIDEST_LINEAR_RANGE * min(values)
        axis = Axis(_percentile(name, capacity), "log" if is_wide else "linear", from_zero=not is_wide)
        plots.append(
            _against_rate(capacity, axis, lambda p, name=name: p.percentile_ms[name] or None, limit, figure)
        )
    yield Chart("Latency against rate", "Each limited time, at the percentile that must keep it.", plots)


def _against_rate(
    capacity: Capacity,
    axis: Axis,
    value_of: Callable[..., float | None],
    limit: float,
    shown: Callable[[float], str],
) -> Plot:
    def points(holds: bool) -> list[Point]:
        return [
            Point(
                point.rate,
                value,
                f"{point.rate:g} a second: {shown(value)} over {counted(point.requests, 'request')}",
            )
            for point in capacity.curve
            if point.holds == holds and (value := value_of(point)) is not None
        ]

    def rules(*rates: float | None) -> list[Point]:
        return [Point(rate, limit, f"{rate_text(rate)} a second") for rate in rates if rate]

    series = [
        Series("limit", "level", "red", [Point(capacity.curve[0].rate, limit, shown(limit))]),
        Series("95% interval", "rule", "grey", rules(capacity.low, capacity.high) if capacity.high else []),
        Series("capacity", "rule", "green", rules(capacity.rate)),
        Series("does not hold", "cross", "orange", points(holds=False)),
        Series("holds", "dot", "blue", points(holds=True)),
    ]
    return Plot(_RATE, axis, series)
