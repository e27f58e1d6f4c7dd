"""A study's trials as rows, each under the one name that it has everywhere."""

from dataclasses import replace
from statistics import geometric_mean

from servetune.dashboards.base.page import Status
from servetune.dashboards.sections.arms import FAULTY, WINNER, Arm
from servetune.dashboards.sections.context import graph_list
from servetune.dashboards.sections.gates import failed, metric_of, status_of
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.tuning import (
    DEFAULT_TRIAL,
    ConfirmedSide,
    FailedTrial,
    ScoredTrial,
    StoredSettings,
    TuneResult,
)
from servetune.tuner.trials.settings import StudyKnob, as_shown

_PROPORTIONAL = (
    ("output_tok_s", "output_tok_s_per_gpu", "total_tok_s"),
    ("capacity_req_s", "capacity_req_s_per_gpu"),
)


def in_a_sentence(name: str) -> str:
    return "the default" if name == DEFAULT_TRIAL else name


def named_trials(result: TuneResult) -> dict[str, ScoredTrial | FailedTrial]:
    """Earlier releases named no failed trial. Those take the numbers that the others leave."""
    taken = {trial.name for trial in result.trials} | ({"trial 0"} if _has_default(result) else set())
    free = {
        is_stale: (name for n in range(len(result.trials)) if (name := f"{prefix} {n}") not in taken)
        for is_stale, prefix in ((False, "trial"), (True, "stale trial"))
    }
    return {trial.name or next(free[bool(trial.stale)]): trial for trial in result.trials}


def _has_default(result: TuneResult) -> bool:
    return any(trial.name == DEFAULT_TRIAL for trial in result.trials)


def settings_text(result: TuneResult, stored: StoredSettings) -> str:
    """The graph list, and the knobs that a deployment takes."""
    settings = result.settings_of(stored)
    shown = [
        (knob, value) for knob, value in settings.in_effect() if not (knob.is_load or _is_of_graphs(knob))
    ]
    graphs = [f"graphs {graph_list(stored.graphs)}"] if settings.has_graphs else []
    knobs = [f"{knob.title} {as_shown(value)}" for knob, value in shown]
    pinned = [f"{key.rpartition('.')[2]} {as_shown(value)}" for key, value in settings.pinned.items()]
    return "; ".join([*graphs, *knobs, *pinned]) or "the stock settings"


def _is_of_graphs(knob: StudyKnob) -> bool:
    return knob.key.startswith("graphs.")


def trial_arm(result: TuneResult, name: str, trial: ScoredTrial | FailedTrial) -> Arm:
    turned = result.settings_of(trial)
    settings = {knob.title: as_shown(value) for knob, value in turned.items() if not _is_of_graphs(knob)}
    if isinstance(trial, ScoredTrial) and trial.live is not None:
        settings["server"] = "changed live" if trial.live else "as started"
    if isinstance(trial, ScoredTrial) and trial.tuned_shapes is not None:
        settings["shapes with tuned tiles"] = str(trial.tuned_shapes)
    elif sibling := next((t for t in result.trials if isinstance(t, ScoredTrial) and not t.stale), None):
        settings["shapes with tuned tiles"] = "-" if trial.stale else str(sibling.tuned_shapes)
    if turned.has_graphs:
        settings["graphs"] = graph_list(trial.graphs)
    metrics = trial.metrics if isinstance(trial, ScoredTrial) else {}
    typical = _typical(result, trial) if isinstance(trial, ConfirmedSide) else {}
    config, gates = result.config_of(trial), _status(result, trial)
    return Arm(name, config, metrics, gates, _badge(result, name, trial), typical, settings)


def own_arm(result: TuneResult) -> Arm:
    """Of the config that the result's metrics describe."""
    name = result.described_trial
    arm = next(arm for arm in contest_arms(result) if arm.name == name)
    if result.interrupted or result.verdict == "infeasible":
        return replace(
            arm, badge=Status("interrupted") if result.interrupted else Status("infeasible", "bad")
        )
    return replace(arm, badge=FAULTY if result.environment.fault else None)


def contest_arms(result: TuneResult) -> list[Arm]:
    """The default, and each trial that the decision speaks of, as their latest runs show them."""
    trials, confirmation, binding = named_trials(result), result.confirmation, result.binding
    if confirmation:
        trials |= {side.name: side for side in (confirmation.default, confirmation.tuned)}
    names = [DEFAULT_TRIAL, result.described_trial, *([confirmation.tuned.name] if confirmation else [])]
    names += [binding.closest_trial] if binding else []
    arms = {name: trial_arm(result, name, trials[name]) for name in names if name in trials}
    if not confirmation:  # a default on other tiles is no trial, and an engine may have run it again
        name = result.described_trial
        arm = arms.get(name) or _default_arm(result)
        gates = status_of(result.gates) if result.failed_gates or name not in arms else arm.gates
        arms[name] = replace(arm, metrics=result.metrics, gates=gates)
    if binding and binding.missed:
        arm, values = (
            arms[binding.closest_trial],
            {metric_of(g.name): g.value for g in binding.missed if g.reference is None},
        )
        missed = failed([gate.name for gate in binding.missed])
        arms[arm.name] = replace(arm, metrics=arm.metrics | values, gates=missed)
    return sorted(arms.values(), key=lambda arm: arm.name != DEFAULT_TRIAL)


def _default_arm(result: TuneResult) -> Arm:
    unmeasured = FailedTrial(graphs=result.config.graphs)
    return trial_arm(result, DEFAULT_TRIAL, unmeasured)


def _typical(result: TuneResult, side: ConfirmedSide) -> Metrics:
    """The gain is the ratio of the two sides' geometric means, so those are what stands beside it."""
    objective = result.objective[0]
    pooled = side.metrics.get(objective)
    if not pooled:
        return {}
    scale = geometric_mean(side.repeats) / pooled
    keys = next((group for group in _PROPORTIONAL if objective in group), (objective,))
    return {key: scale * (side.metrics[key] or 0) for key in keys}


def _status(result: TuneResult, trial: ScoredTrial | FailedTrial) -> Status:
    if trial.stale:
        return Status("stale")
    if isinstance(trial, FailedTrial):
        return Status("pruned") if trial.pruned is not None else Status(f"run failed: {trial.failure}", "bad")
    if not trial.feasible:
        return failed(trial.failed_gates or ["a graph size is not trusted"])
    return status_of([replace(gate, passed=True) for gate in result.gates])


def _badge(result: TuneResult, name: str, trial: ScoredTrial | FailedTrial) -> Status | None:
    if result.binding and name == result.binding.closest_trial:
        return Status("closest")
    if result.best and name == result.described_trial:
        return Status("unconfirmed leader") if result.interrupted else WINNER
    if isinstance(trial, ScoredTrial) and not (trial.in_space or trial.stale):
        return Status("outside the search's limits")
    return None
