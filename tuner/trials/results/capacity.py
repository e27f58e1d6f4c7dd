"""A capacity, as `capacity` and `tune` report it."""

from pydantic import ConfigDict

from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.trials.results.base import Stored, optional
from servetune.tuner.trials.results.serving import ServingResult

BACKLOG = "backlog"  # beside the limits' names and "failed", as what binds


class CurvePoint(Stored):
    """One rate that was tried. It holds that run's metrics too, each under its name."""

    model_config = ConfigDict(extra="allow")

    rate: float
    attainment: float
    requests: int
    holds: bool
    backlog_grew: bool
    stopped_early: bool
    percentile_ms: dict[str, float | None]  # by limit, at the percentile of capacity.attainment


class Deployment(Stored):
    rate: float | None  # of one replica; None if no rate keeps the limits
    gpus: int  # of one replica
    replicas: int | None = optional()
    cost_per_million_output_tokens: float | None = optional()


class Capacity(Deployment):
    low: float | None
    high: float | None  # None too if every rate that the client could send held
    attainment: float
    binding: str | None
    output_tokens: float | None  # for each arrival
    requests: int  # that the search sent
    curve: list[CurvePoint]
    alone_ms: dict[str, float | None] | None = optional()  # as `percentile_ms`, one request at a time

    def why_none(self, limits: GoodputConfig) -> str:
        """Why no rate keeps them, as a sentence."""
        limit, alone = dict(limits).get(self.binding or ""), (self.alone_ms or {}).get(self.binding or "")
        if limit and alone and alone > limit:
            return (
                f"Even one request at a time takes {alone:,.4g} ms at percentile {100 * self.attainment:g}, "
                f"and goodput.{self.binding} is {limit:g}. Loosen that, or use a faster model or config."
            )
        lowest = self.curve[0]
        cause = f"missed goodput.{self.binding}" if limit else "failed"
        what = (
            "the backlog grew"
            if self.binding == BACKLOG
            else f"{1 - lowest.attainment:.0%} of the requests {cause}"
        )
        return f"At {lowest.rate:.4g} requests a second, the lowest rate that was tried, {what}."

    @property
    def metrics(self) -> dict[str, float]:
        cost = self.cost_per_million_output_tokens
        return {
            "capacity_req_s": self.rate or 0.0,
            "capacity_req_s_per_gpu": (self.rate or 0.0) / self.gpus,
            **(
                {"capacity_req_s_low": self.low, "capacity_req_s_high": self.high}
                if self.low and self.high
                else {}
            ),
            **({} if cost is None else {"cost_per_million_output_tokens": cost}),
        }


class Saving(Stored):
    """Of a tuned config over the default, at capacity.demand."""

    default: Deployment
    gpus: int | None
    per_hour: float | None


class CapacityResult(ServingResult):
    capacity: Capacity
