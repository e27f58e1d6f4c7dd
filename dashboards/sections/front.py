"""Throughput against each user's speed, for a study's trials or a sweep's jobs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import figure, label_of
from servetune.tuner.trials.findings import Metrics

_PER_USER, _PER_GPU = "user_tok_s", "output_tok_s_per_gpu"


class Contender(NamedTuple):
    name: str
    metrics: Metrics
    is_eligible: bool
    detail: str = ""


def front_chart(noun: str, contenders: Sequence[Contender], caption: str) -> Iterator[Chart]:
    """The front is that of the points which are drawn, so none that is eligible lies beyond it."""
    drawn = [each for each in contenders if each.metrics.get(_PER_USER) and each.metrics.get(_PER_GPU)]
    if len(drawn) < 2:
        return
    front: list[Contender] = []
    behind: list[Contender] = []
    for each in sorted((each for each in drawn if each.is_eligible), key=_speeds, reverse=True):
        (behind if front and _speeds(each)[1] <= _speeds(front[-1])[1] else front).append(each)
    series = [
        Series("ruled out", "cross", "orange", [_point(each) for each in drawn if not each.is_eligible]),
        Series(f"other {noun}s", "dot", "blue", list(map(_point, behind))),
        Series("on the front", "diamond", "green", list(map(_point, front)), is_joined=True),
    ]
    yield Chart("Pareto front", caption, [Plot(Axis(label_of(_PER_USER)), Axis(label_of(_PER_GPU)), series)])


def _speeds(contender: Contender) -> tuple[float, float]:
    return contender.metrics[_PER_GPU] or 0, contender.metrics[_PER_USER] or 0


def _point(contender: Contender) -> Point:
    per_gpu, per_user = _speeds(contender)
    name = f"{contender.name} ({contender.detail})" if contender.detail else contender.name
    hover = f"{name}: {figure(per_gpu)} tokens/s for each GPU, {figure(per_user)} for each user"
    return Point(per_user, per_gpu, hover, contender.name)
