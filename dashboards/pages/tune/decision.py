"""What a study found, and what to do next."""

import json
import math
import shlex
from pathlib import Path

from servetune.dashboards.base.numbers import counted, with_interval
from servetune.dashboards.base.page import Decision, Step
from servetune.dashboards.pages.tune.precision import cost_of_the_gate
from servetune.dashboards.pages.tune.saving import gpus_saved, worth
from servetune.dashboards.pages.tune.trials import in_a_sentence, settings_text
from servetune.dashboards.sections.commands import (
    SavedConfig,
    advice_after_failing,
    export_step,
    is_masked,
    is_of_acceptance,
    settings,
)
from servetune.dashboards.sections.gates import miss_text, tally
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.results.tuning import Confirmation, TuneResult

_MARGIN = 0.1  # of a loosened limit, so that noise does not break it again
_NEARLY_ALL = 0.95


def decision_of(result: TuneResult, folder: Path) -> Decision:
    if result.interrupted:
        return _interrupted(result, folder)
    if result.verdict == "infeasible":
        return _infeasible(result, folder)
    decision = _verdict(result, folder)
    if not result.missed_share or result.environment.fault:
        return decision
    headline = f"{result.missed_share:.0%} of the requests miss their limits, even under the best config"
    advice = "One replica cannot serve this load. Find its rate, or tune with search.objective=capacity."
    rate = SavedConfig(folder, "best", result.config).step("Find the rate that it holds", "capacity")
    return Decision(
        "bad", headline, [advice, f"{decision.headline}.", *decision.grounds], [*rate, *decision.steps]
    )


def _verdict(result: TuneResult, folder: Path) -> Decision:
    confirmation = result.confirmation
    grounds = [_why(result), _in_best_yaml(result), *([_gain(result, confirmation)] if confirmation else [])]
    grounds += [
        *worth(result),
        *cost_of_the_gate(result),
        *_changes(result),
        *_light_load(result),
        tally(result.gates, result.provisional),
    ]
    grounds += _front(result)
    best = SavedConfig(folder, "best", result.config)
    if result.environment.fault:
        steps = best.step("Run it without the fault", "measure", with_fault=False)
        return Decision("bad", "Do not deploy from this study: it ran with a fault", grounds, steps)
    steps = best.step("Run it", "measure") + best.serve_step()
    steps += export_step(result, folder, result.config, "Export it") + _front_steps(result, folder)
    if not (confirmation and result.verdict == "improved"):
        return Decision("plain", "Keep the default config", grounds, steps)
    if not confirmation.gain.is_real:
        reason = "the default fails its gates"
    elif not confirmation.default.metrics[result.objective[0]]:
        reason = (
            "the default keeps the limits at no rate"
            if result.capacity
            else "the default serves no good request"
        )
    else:
        reason = f"{confirmation.gain.mean:+.1%} {_objective(result)}{gpus_saved(result)}"
    return Decision("good", f"Deploy the tuned config: {reason}", grounds, steps)


def _objective(result: TuneResult) -> str:
    if result.config.seeks_capacity:
        return "capacity for each GPU"
    return "goodput" if "goodput_req_s" in result.objective else "throughput"


def _why(result: TuneResult) -> str:
    confirmation = result.confirmation
    if not confirmation:
        return "No other config for this load was measured and passed the gates."
    default, tuned = confirmation.default, confirmation.tuned
    if result.verdict == "improved":
        broken = ", ".join(default.failed_gates) or "on a graph size that is not trusted"
        return f"The winner is {tuned.name}." + ("" if default.feasible else f" The default fails {broken}.")
    if not tuned.feasible:
        broken = ", ".join(tuned.failed_gates) or "on a graph size that is not trusted"
        return f"The best challenger was {tuned.name}, and on fresh runs it fails {broken}."
    outcome = "it is slower" if confirmation.gain.high < 0 else "no gain stands out from the noise"
    return f"The best challenger was {tuned.name}, and on fresh runs {outcome}."


def _in_best_yaml(result: TuneResult) -> str:
    held = f"best.yaml holds {in_a_sentence(result.described_trial)}"
    if not (result.best and result.knows_settings):
        return f"{held}."
    kept = sum(bool(found.kept) for found in result.tiles) if result.verdict == "improved" else 0
    tiles = f"; tiles tuned for {counted(kept, 'shape')}" if kept else ""
    return f"{held}: {settings_text(result, result.best)}{tiles}."


def _gain(result: TuneResult, confirmation: Confirmation) -> str:
    pairs = f"{len(confirmation.tuned.repeats)} interleaved pairs of fresh runs"
    if starts := confirmation.tuned.starts:
        fresh = "loads of each one's weights" if result.ran_on_our_runtime else "starts of each server"
        pairs = f"{len(confirmation.tuned.repeats)} runs of each, on {starts} fresh {fresh}"
    for side in (confirmation.default, confirmation.tuned):
        if not side.metrics[result.objective[0]]:
            name = in_a_sentence(side.name)
            none = "held no rate" if result.capacity else "served no good request"
            return f"In {pairs}, {name} {none}, so there is no ratio to state."
    gain = with_interval(confirmation.gain)
    return (
        f"The {_objective(result)} of {confirmation.tuned.name} against the default's: {gain}, over {pairs}."
    )


def _light_load(result: TuneResult) -> list[str]:
    """In an open loop, the arrivals cap the goodput."""
    default = result.confirmation.default.metrics if result.confirmation else result.metrics
    share = default.get("good_share") or 0
    if _objective(result) != "goodput" or result.config.workload.is_closed_loop or share < _NEARLY_ALL:
        return []
    return [
        f"The default already keeps the limits for {share:.1%} of the requests, so little can be gained at "
        "this arrival rate. To find which config holds more, tune with search.objective=capacity."
    ]


def _changes(result: TuneResult) -> list[str]:
    changes = result.changes
    if not changes:
        return []
    texts = {
        "Flags to set": changes.flags,
        "Variables to set": shlex.join(f"{name}={value}" for name, value in changes.variables.items()),
        "Settings for the engine's config file": json.dumps(changes.settings) if changes.settings else "",
        "Remove": " ".join(changes.removed),
    }
    return [f"{label}: {text}" for label, text in texts.items() if text]


def _front(result: TuneResult) -> list[str]:
    if not result.pareto:
        return []
    return [f"The Pareto front has {counted(len(result.pareto), 'point')}, each with a config of its own."]


def _front_steps(result: TuneResult, folder: Path) -> list[Step]:
    """For the end of the front that serves each user fastest. best.yaml is nearest to the other."""
    if not result.pareto or (result.best and result.pareto[-1].name == result.described_trial):
        return []
    point = result.pareto[-1]
    which = f"{in_a_sentence(point.name)}, the front's fastest for each user"
    saved = SavedConfig(folder, point.config, result.config)
    run = saved.step(f"Run {which}", "measure", with_fault=False) + saved.serve_step("Serve that point")
    return run + export_step(
        result, folder, result.config, "Export that point", f"export.config={point.config}"
    )


def _interrupted(result: TuneResult, folder: Path) -> Decision:
    config = result.config
    done = sum(not trial.stale for trial in result.trials)
    grounds = [f"The search had ended {done} of its {counted(config.search.trials, 'trial')}."]
    stores = settings(config, "home", "search.study", "search.storage", "tracking.uri", "tracking.experiment")
    resume = SavedConfig(folder, result.config_file, config).step(
        "Resume it", "tune", f"out={folder}", *stores
    )
    if not resume or is_masked([resume[0].command, config.model_dump_json()]):
        resume = []
        grounds.append("The command that started it resumes it.")
    if not result.best:
        grounds += [f"So far, {text}." for text in _closest(result)]
        return Decision("plain", "Interrupted: no trial has passed the gates yet", grounds, resume)
    grounds += [_in_best_yaml(result), *_changes(result), tally(result.gates, result.provisional)]
    run = SavedConfig(folder, "best", config).step("Run it", "measure", with_fault=False)
    headline = f"Interrupted: {in_a_sentence(result.described_trial)} leads, but is not confirmed"
    return Decision("plain", headline, grounds, resume + run)


def _missed(result: TuneResult) -> list[Gate]:
    """Earlier releases kept only the worst miss."""
    binding = result.binding
    return (
        list(binding.missed or [Gate(binding.name, False, binding.value, binding.limit)]) if binding else []
    )


def _closest(result: TuneResult) -> list[str]:
    if not result.binding:
        return [f"every trial has a graph size that is not trusted: {result.graphs.suspect_sizes}"]
    name, misses = in_a_sentence(result.binding.closest_trial), " and ".join(map(miss_text, _missed(result)))
    return [f"{name} comes closest, and there {misses}"]


def _infeasible(result: TuneResult, folder: Path) -> Decision:
    binding, missed = result.binding, _missed(result)
    saved = SavedConfig(folder, result.config_file, result.config)
    grounds = ["No trial at this load passed the gates, so there is no best.yaml."]
    grounds += [f"Of them all, {text}." for text in _closest(result)]
    steps = []
    if not binding or any(is_of_acceptance(gate) and gate.value for gate in missed):
        steps += saved.step("Find why acceptance is low", "diagnose")
    loosened = [override for gate in missed if (override := _loosened(result, gate))]
    if binding and len(loosened) == len(missed):
        grounds.append(f"Loosen the limits to {' '.join(loosened)}, or change the load or the model.")
        steps += saved.step(
            f"Tune with limits that {in_a_sentence(binding.closest_trial)} keeps", "tune", *loosened
        )
    grounds += [*advice_after_failing(missed), *_front(result)]
    steps += _front_steps(result, folder)
    headline = f"Infeasible: {binding.name} binds" if binding else "Infeasible: no graph list can be trusted"
    return Decision("bad", headline, grounds, steps or saved.step("Measure the default", "measure"))


def _loosened(result: TuneResult, gate: Gate) -> str | None:
    """An override under which this value passes. A regression or a failed request is not to be allowed."""
    if gate.name == "max_banned_sizes":
        return "search.banned_sizes=[]"
    if (
        gate.name not in result.config.gates.fixed_limits
        or gate.name == "max_failed_requests"
        or not gate.value
    ):
        return None
    digit = 10.0 ** (math.floor(math.log10(gate.value)) - 1)
    if gate.name.startswith("max_"):
        limit = math.ceil(gate.value * (1 + _MARGIN) / digit) * digit
    else:
        limit = math.floor(gate.value * (1 - _MARGIN) / digit) * digit
    return f"gates.{gate.name}={max(limit, 1) if gate.name == 'min_acceptance_length' else limit:.10g}"
