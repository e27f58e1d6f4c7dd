"""What a run at one rate shows: which requests missed their limits, and whether a backlog grew."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from servetune.tuner.analysis.metrics import derive
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.traffic.offers import Offer
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.measurement import CLIENT_LAG, Measurement, RequestRecord

FAILED = "failed"  # beside the limits' names, as a cause of a miss
_MOST_LEFT_OUT = 0.15  # of a run's time, at either end
_GROWING_MISSES = 0.5  # the share that a growing backlog counts as, since in the end it misses any limit
_NOTABLE_LAG_MS, _NOTABLE_SHARE_OF_A_LIMIT = 5, 0.1


@dataclass(frozen=True)
class Traffic:
    """A run's requests, in the order of their arrival."""

    sent_s: tuple[float, ...]
    lengths: tuple[tuple[int, int], ...]  # of the prompt and the output
    first_counted: int


@dataclass(frozen=True)
class RateRun:
    """A study stores these, and not the requests' tokens."""

    rate: float | None  # None for a closed loop
    arrivals: int
    counted: int  # requests, without those of its start and its end
    missed: tuple[int, ...]  # the places of those among them that missed a limit
    slowest: tuple[int, ...]  # the places of the share that may miss, whether they did or not
    causes: dict[str, int]  # by limit, the requests that missed it
    strain: float  # latency over its limit, for the last request that must be good
    in_flight: float  # on average
    served_rate: float  # conversations that ended in a second, while others were still arriving
    output_tokens: int
    is_growing: bool = False  # its backlog
    was_stopped: bool = False  # as hopeless
    client_lag_ms: float = 0  # if it is enough to cause misses
    latency_ms: dict[str, float | None] = field(
        default_factory=dict
    )  # by limit, at the attainment's percentile
    metrics: Metrics = field(default_factory=dict)
    traffic: Traffic | None = None  # if each arrival was one request, and none failed

    @property
    def attainment(self) -> float:
        return 1 - len(self.missed) / self.counted

    @property
    def miss_share(self) -> float:
        return max(1 - self.attainment, _GROWING_MISSES * self.is_growing)

    @property
    def surely_served(self) -> float:
        """A rate that the server can keep up with. A refusal ends a request without serving it."""
        return 0 if FAILED in self.causes else self.served_rate * (1 - 2 / math.sqrt(self.arrivals))

    def holds(self, attainment: float) -> bool:
        return self.attainment >= attainment and not (self.is_growing or self.was_stopped)


def rate_run(
    records: Sequence[RequestRecord],
    offer: Offer,
    limits: GoodputConfig,
    attainment: float,
    is_trimmed: bool = True,
) -> RateRun:
    """The first requests meet an idle server and the last a draining one, so `is_trimmed` leaves both out."""
    records, rate = sorted(records, key=lambda record: record.sent_s), offer.rate
    sent, ended = np.array([(record.sent_s, record.finished_s) for record in records]).T
    opened = {record.conversation: record.sent_s for record in reversed(records)}
    last_arrival = max(opened.values())
    margin = min(np.percentile(ended - sent, 90), _MOST_LEFT_OUT * last_arrival) if rate else 0
    is_steady = (sent >= margin) & (sent <= last_arrival - margin)
    is_counted = is_steady if is_trimmed and rate and is_steady.any() else np.full(len(sent), True)
    counted = [record for record, counts in zip(records, is_counted, strict=True) if counts]

    by_limit = {name: np.array([record.ms(name) for record in counted]) / ms for name, ms in limits if ms}
    failed = np.array([bool(record.failure) for record in counted])
    strains = np.where(failed, math.inf, np.max(list(by_limit.values()), axis=0))
    order, good = np.argsort(strains), math.ceil(attainment * len(counted) - 1e-9)
    causes = {name: int(((ratios > 1) & ~failed).sum()) for name, ratios in by_limit.items()}
    backlog = np.arange(len(sent)) - np.searchsorted(np.sort(ended), sent)
    # Until the first requests have ended, any server only fills up.
    filled = max(margin, min(np.percentile((ended - sent)[: len(sent) // 10 + 1], 90), last_arrival / 2))
    is_plain = rate and len(opened) == len(records) and not any(record.failure for record in records)
    return RateRun(
        rate,
        len(opened),
        len(counted),
        missed=tuple(np.flatnonzero(strains > 1).tolist()),
        slowest=tuple(sorted(order[good:].tolist())),
        causes=causes | ({FAILED: int(failed.sum())} if failed.any() else {}),
        strain=min(float(strains[order[good - 1]]), 1e9),
        in_flight=float((ended - sent).sum() / ended.max()),
        served_rate=_served_rate(ended, margin, last_arrival) * len(opened) / len(records),
        output_tokens=sum(record.output_length for record in records),
        is_growing=bool(rate) and _grows(backlog[(sent >= filled) & (sent <= last_arrival)]),
        was_stopped=len(opened) < offer.count,
        latency_ms={
            name: _ranked(ratios, failed, good, dict(limits)[name]) for name, ratios in by_limit.items()
        },
        traffic=_traffic(records, int(is_counted.argmax())) if is_plain else None,
    )


def measured_rate_run(run: Measurement, offer: Offer, config: Config) -> RateRun:
    """A trace's busiest part may be its first or its last, so all of it counts."""
    limits, lag_ms = config.goodput, run.figures.get(CLIENT_LAG, 0)
    found = rate_run(run.requests, offer, limits, config.capacity.attainment, not config.workload.replay)
    is_late = lag_ms > max(_NOTABLE_LAG_MS, _NOTABLE_SHARE_OF_A_LIMIT * min(ms for _, ms in limits if ms))
    return replace(found, client_lag_ms=lag_ms * is_late, metrics=derive(run))


def _traffic(records: Sequence[RequestRecord], first_counted: int) -> Traffic:
    lengths = tuple((len(record.prompt_token_ids), record.output_length) for record in records)
    return Traffic(tuple(record.sent_s for record in records), lengths, first_counted)


def _ranked(ratios: np.ndarray, failed: np.ndarray, rank: int, limit_ms: float) -> float | None:
    """None if that rank is a failed request's."""
    served = np.sort(ratios[~failed])
    return float(limit_ms * served[rank - 1]) if rank <= len(served) else None


def _served_rate(ended: np.ndarray, start: float, end: float) -> float:
    between = int(((ended > start) & (ended <= end)).sum())
    return between / (end - start) if start and between else len(ended) / float(ended.max())


def _grows(backlog: np.ndarray) -> bool:
    """A burst raises a backlog too, but then it falls back. Only growth lifts its lowest point."""
    if len(backlog) < 4:
        return False
    before, after = (half.min() for half in np.array_split(backlog, 2))
    return bool(after - before > 2 + 2 * math.sqrt(max(before, 0)) + 0.1 * math.sqrt(len(backlog)))
