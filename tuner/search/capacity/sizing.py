"""From the runs of a search to its answer: the rate, the limit that binds, the replicas and the cost."""

import math
from collections import Counter

from servetune.tuner.analysis.attainment import RateRun
from servetune.tuner.config.schema import Config
from servetune.tuner.search.capacity.rates import RateSearch
from servetune.tuner.trials.findings import Gain
from servetune.tuner.trials.results.capacity import BACKLOG, Capacity, CurvePoint, Deployment, Saving


def capacity_of(search: RateSearch, config: Config) -> Capacity:
    """If no upper bound is known, the highest rate that held stands for the capacity."""
    found, held = search.found, search.held
    if found and search.has_a_slow_client and found.high > search.lowest_late:
        found = None  # the server may hold rates that the client cannot send
    highest = search.highest_held
    rate, low, high = (found.rate, found.low, found.high) if found else (highest, highest, None)
    tokens = sum(run.output_tokens for run in held) / sum(run.arrivals for run in held) if held else None
    return Capacity(
        **dict(_deployment(config, rate, tokens)),
        low=low,
        high=high,
        attainment=config.capacity.attainment,
        binding=_binding(search) if found or not held else None,
        output_tokens=tokens,
        requests=search.spent,
        curve=[_point(run, search) for run in sorted(search.runs, key=lambda run: run.rate or 0)],
        alone_ms=search.alone.latency_ms if search.alone else None,
    )


def saving_over(default: Config, tuned: Capacity, gain: Gain) -> Saving | None:
    """The default's rate follows from the paired gain, which is more exact than a search of its own."""
    if not tuned.rate:
        return None
    rate = tuned.rate / tuned.gpus / (1 + gain.mean) * default.replica_gpus
    before, price = _deployment(default, rate, tuned.output_tokens), default.cost.gpu_hour
    gpus = (
        before.replicas * before.gpus - tuned.replicas * tuned.gpus
        if before.replicas and tuned.replicas
        else None
    )
    return Saving(default=before, gpus=gpus, per_hour=None if gpus is None or price is None else gpus * price)


def _deployment(config: Config, rate: float | None, output_tokens: float | None) -> Deployment:
    demand, price, gpus = config.capacity.demand, config.cost.gpu_hour, config.replica_gpus
    millions_an_hour = (rate or 0) * (output_tokens or 0) * 3600 / 1e6
    return Deployment(
        rate=rate,
        gpus=gpus,
        replicas=math.ceil(demand / rate) if demand and rate else None,
        cost_per_million_output_tokens=gpus * price / millions_an_hour
        if price is not None and millions_an_hour
        else None,
    )


def _binding(search: RateSearch) -> str | None:
    """What most requests missed at the two lowest rates that did not hold. Higher ones miss every limit."""
    attainment = search.goal.attainment
    missed = sorted((run for run in search.runs if not run.holds(attainment)), key=lambda run: run.rate or 0)[
        :2
    ]
    if search.alone and not search.held and search.alone.attainment < attainment:
        missed = [search.alone]
    if not missed:
        return None
    if missed[0].attainment >= attainment and missed[0].is_growing:
        return BACKLOG
    causes = sum((Counter(run.causes) for run in missed), Counter[str]())
    return max(causes, key=causes.__getitem__, default=BACKLOG)


def _point(run: RateRun, search: RateSearch) -> CurvePoint:
    assert run.rate
    return CurvePoint(
        rate=run.rate,
        attainment=run.attainment,
        requests=run.arrivals,
        holds=run.holds(search.goal.attainment),
        backlog_grew=run.is_growing,
        stopped_early=run.was_stopped,
        percentile_ms=run.latency_ms,
        **run.metrics,
    )
