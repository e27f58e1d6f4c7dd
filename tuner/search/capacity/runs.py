"""A config's full search for its capacity, as steps of a study. Each rate is a child run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.attainment import RateRun, measured_rate_run
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job, no_gates
from servetune.tuner.search.capacity.rates import Ending, Goal, RateRuns, RateSearch
from servetune.tuner.search.capacity.sizing import capacity_of
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.traffic.offers import Offer, own_rate
from servetune.tuner.trials.failure import Failure, RunFailed, succeeded
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.capacity import Capacity
from servetune.tuner.trials.trial import SharedServer, Trial

_RATE_RUN = TypeAdapter(RateRun)


def check_has_a_rate(config: Config) -> None:
    if config.workload.replay and own_rate(config.workload, config.seed) == float("inf"):
        raise BadInput(
            f"workload.replay: the requests of {config.workload.path} all arrive at once, so they have "
            "no rate to raise or lower. Use false for random arrivals."
        )


def on_one_server(trial: Trial) -> Trial:
    return replace(trial, server=trial.server or SharedServer(trial.config))


def one_pass(config: Config, rate: float | None) -> Offer:
    """The workload as a reference has it, for the probes and gates. With no rate, a full batch at a time."""
    clients = min(config.workload.requests if rate else config.engine.max_batch, config.most_in_flight)
    return Offer(rate or None, config.workload.requests, clients, is_the_workload=True)


def best_attainment(tried: RateRuns) -> float:
    """Where no rate holds."""
    return max((run.attainment for run in tried.runs if not run.is_growing), default=0.0)


def slow_client(tried: RateRuns) -> str:
    late, held = min(tried.late, key=lambda run: run.rate or 0), tried.highest_held
    known = f", which held {held:.4g} a second" if held else ""
    return (
        f"servetune's own client is too slow for {late.rate:.4g} requests a second. It ran "
        f"{late.client_lag_ms:.0f} ms late, so the misses may be its own and not those of the server{known}. "
        "Raise backend.client_processes, or run it on a machine with more free cores"
    )


def search_capacity(
    job: Job[Any], trial: Trial, start: float | None, has_time: Callable[[], bool] = lambda: True
) -> tuple[Capacity, RateSearch]:
    """`start` is the first rate to try."""
    trial, config = on_one_server(trial), trial.config
    search = RateSearch(Goal.of(config), lambda offer: _served(job, trial, offer), has_time=has_time)
    ending = search.run(start or search.first_guess(config.engine.max_batch))
    if ending == "busy_client" and not search.is_bracketed:
        raise RunFailed(f"{slow_client(search)}. The command then goes on from here.")
    capacity = capacity_of(search, config)
    _remark(job, config, search, capacity, ending)
    return capacity, search


def _served(job: Job[Any], trial: Trial, offer: Offer) -> RateRun:
    name = f"{offer.rate:.4g} requests/s" if offer.rate else f"{offer.clients} at a time"

    def measure(keep: Callable[[Any], None]) -> RateRun | Failure:
        found: list[RateRun | Failure] = []

        def summarise(outcome: Measurement | Failure) -> None:
            run = outcome if isinstance(outcome, Failure) else measured_rate_run(outcome, offer, trial.config)
            found.append(run)
            if isinstance(run, RateRun) and not run.client_lag_ms:  # a faster client must try it again
                keep(run)

        with progress_bar(f"{offer.count:,} requests, {name}") as progress:
            job.run_trial(
                name, "rate", replace(trial, offer=offer), progress, keep=summarise, gates_of=no_gates
            )
        return found[0]

    step = StudyStep("rate", (trial,), (offer.rate or 0, offer.count, offer.clients, offer.draw))
    run = succeeded(job.once(step, _RATE_RUN, measure), f"The run at {name}")
    remarks = {", with a growing backlog": run.is_growing, ", stopped early": run.was_stopped}
    verdict = f"{run.attainment:.1%} good{''.join(text for text, holds in remarks.items() if holds)}"
    say(f"{name}: {verdict if offer.rate else f'{run.served_rate:.4g} requests/s'}")
    return run


def _remark(job: Job[Any], config: Config, search: RateSearch, capacity: Capacity, ending: Ending) -> None:
    more = "search.timeout_s" if not search.has_time() else "capacity.max_requests"
    found = search.found
    if ending == "busy_client":
        job.warn("busy_client", f"The search ended early, since {slow_client(search)}.")
    elif ending == "spent" and capacity.rate and not capacity.high:
        text = f"Every rate kept the limits, so the capacity is above {capacity.rate:.4g} a second."
        job.warn("no_upper_bound", f"{text} Raise {more}, or tighten the limits.")
    elif ending == "spent" and not capacity.rate:
        job.warn("search_cut_short", f"The search ended before it had tried a low rate. Raise {more}.")
    elif found and search.has_only_short_runs:
        text = "No run was long enough for a queue to settle, so the capacity may lie below the interval."
        job.warn("short_runs", f"{text} Raise {more}, so that the search sends thousands of requests.")
    elif found and found.is_shallow:
        text = "Misses hardly fall with the rate, so the capacity may lie well below the interval."
        job.warn("shallow_limit", f"{text} Look for bursts or long requests that miss a limit at any rate.")
    elif ending == "spent" and found and found.width > search.goal.width:
        job.note(
            f"The interval spans {found.width:.0%} of the rate, above capacity.width. For less, raise {more}."
        )
    dialect, most = DIALECTS.get(config.backend.name), max(run.arrivals for run in search.runs)
    if (
        dialect
        and not dialect.takes_cache_salt
        and config.kv.prefix_cache
        and most > config.workload.requests
    ):
        job.warn(
            "warm_cache",
            f"The prompts were sent many times over, and backend={config.backend.name} sends no cache salt. "
            f"Repeats may skip their prefill, so the rate may be too high. Give it {most:,} prompts.",
        )
