"""How `tune` measures a trial under search.objective=capacity."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from servetune.tuner.analysis.attainment import RateRun, measured_rate_run
from servetune.tuner.backends.base import Backend
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.capacity.crossing import Crossing
from servetune.tuner.search.capacity.rates import Goal
from servetune.tuner.search.capacity.runs import best_attainment, on_one_server, one_pass, slow_client
from servetune.tuner.traffic.offers import Offer
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Measurement, Steps
from servetune.tuner.trials.trial import Progress, Trial

# By stage. The search has picked its winner on its own arrivals, so the contests draw others.
_FIRST_DRAWS = {"default": 10_000, "serving": 10_000, "runoff": 20_000, "confirm": 30_000}
_NEARLY = 0.96  # of the leader's rate; a trial that does not hold this is pruned
_FROM_A_NEAR_RATE, _FROM_A_GUESS = 1.05, 1.2  # the first step


class _Fault(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def measure_capacities(job: Job[Any]) -> None:
    """From now on, each trial finds its rate, and then serves the workload once at that rate."""
    known: dict[str, float] = {}
    job.measuring |= {stage: partial(_measure, known, draw) for stage, draw in _FIRST_DRAWS.items()}


def _measure(
    known: dict[str, float], first_draw: int, backend: Backend, trial: Trial, progress: Progress
) -> Measurement | Failure:
    """`known` holds the rates so far, by config, for the next search to start from."""
    config, key, began = trial.config, trial.config.model_dump_json(), time.monotonic()
    steps: dict[float | None, Steps | None] = {}

    def run(offer: Offer) -> Measurement:
        outcome = backend.measure(replace(on_one_server(trial), offer=offer), lambda _: progress(0.5))
        if isinstance(outcome, Failure):
            raise _Fault(outcome)
        return outcome

    def serve(offer: Offer) -> RateRun:
        measurement = run(offer)
        steps[offer.rate] = measurement.steps
        return measured_rate_run(measurement, offer, config)

    count = config.capacity.trial_requests
    crossing = Crossing(
        replace(Goal.of(config), most_requests=max(10 * count, config.capacity.max_requests)), serve
    )
    least = _NEARLY * (trial.rate_to_beat or 0)
    try:
        start = least or known.get(key) or max(known.values(), default=0) or config.workload.rate
        step = _FROM_A_NEAR_RATE if least or key in known else _FROM_A_GUESS
        start = start or crossing.first_guess(config.engine.max_batch)
        rate = crossing.find(start, count, first_draw + trial.repeat, step, must_hold=bool(least))
        if crossing.has_a_slow_client:
            return Failure(slow_client(crossing))
        if rate is None:
            return Failure(
                f"it misses the limits at {least:.4g} requests/s, below the leader's rate", pruned=True
            )
        known[key], measurement = rate, run(one_pass(config, rate))
    except _Fault as fault:
        return fault.failure
    finally:
        if not trial.server:
            backend.stop_server()
    figures = {"capacity_req_s": rate, "capacity_req_s_per_gpu": rate / measurement.gpus}
    figures |= {} if rate else {"attainment": best_attainment(crossing)}
    highest = crossing.highest_held  # one pass may be too short for batches to build up
    return replace(
        measurement,
        figures=measurement.figures | figures,
        steps=steps[highest] if highest else measurement.steps,
        server=measurement.server and replace(measurement.server, took_s=time.monotonic() - began),
    )
