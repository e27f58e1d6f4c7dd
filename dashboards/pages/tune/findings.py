"""The sections of a study's report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from servetune.dashboards.base.numbers import METRICS, counted, figure, label_of
from servetune.dashboards.base.page import Cell, Findings, Row, Section, Table
from servetune.dashboards.pages.tune.charts import charts_of
from servetune.dashboards.pages.tune.decision import decision_of
from servetune.dashboards.pages.tune.precision import precision_section
from servetune.dashboards.pages.tune.trials import (
    contest_arms,
    in_a_sentence,
    named_trials,
    settings_text,
    trial_arm,
)
from servetune.dashboards.sections.arms import Arm, arms_sheet, arms_table
from servetune.dashboards.sections.capacity import curve_section
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.gates import amounts, bound_of, gates_section
from servetune.dashboards.sections.serving import metrics_section, runtime_section
from servetune.tuner.trials.findings import BindingLimit, Gate
from servetune.tuner.trials.results.tuning import Confirmation, TuneResult
from servetune.tuner.trials.settings import as_shown

_MOST_LEFT_OUT = 20
_MOST_TRIALS = 200  # in the page's table; result.json has them all
_RANKS_ONLY = "These capacities are from short runs, and only rank the trials. Plan with the rate above."


def findings(result: TuneResult, folder: Path) -> Findings:
    arms, described = contest_arms(result), in_a_sentence(result.described_trial)
    contest, binding = result.confirmation, result.binding
    remarks = [_RANKS_ONLY] if result.capacity else []
    sections = [
        Section("Contenders", [arms_table("trial", arms), *remarks], leads=True, in_terminal=False),
        *([_limits(binding)] if binding else []),
        *precision_section(result),
        *_front(result),
        _contest(result, contest) if contest else metrics_section(result.metrics, f"Metrics of {described}"),
        *([curve_section(result.capacity)] if result.capacity else []),
        *gates_section(result.gates, f"Gates of {described}"),
        *runtime_section(result, f"What ran for {described}"),
        *_suspects(result),
        *_left_out(result),
        *_trials(result, [arm.name for arm in arms]),
    ]
    context = shared_context([(result, arm.config) for arm in arms if arm.config])
    return Findings(
        context, decision_of(result, folder), sections, [*charts_of(result)], _sheet(result, arms)
    )


def _sheet(result: TuneResult, arms: Sequence[Arm]) -> list[list[Cell]]:
    """Scripts find the rows `tuned` and `best` by those names, so a trial's own is in a last column."""
    roles = {result.confirmation.tuned.name: "tuned"} if result.confirmation else {}
    if result.best and not result.confirmation:
        roles = {result.described_trial: "best"}
    sheet = arms_sheet([replace(arm, name=roles.get(arm.name, arm.name)) for arm in arms])
    return [[*row, name] for row, name in zip(sheet, ["trial", *(arm.name for arm in arms)], strict=True)]


def _contest(result: TuneResult, confirmation: Confirmation) -> Section:
    sides = confirmation.default, confirmation.tuned
    before, after = (trial_arm(result, side.name, side).figures for side in sides)
    rows = []
    for key in (key for key in METRICS if key in before or key in after):
        was, now = before.get(key), after.get(key)
        rows.append(
            Row(METRICS[key], [figure(was), figure(now), f"{now / was - 1:+.1%}" if was and now else "-"])
        )
    basis = (
        f"Of {len(confirmation.tuned.repeats)} fresh runs each. The objective is their geometric mean, and "
        "the other figures take all their requests together."
    )
    if result.config.seeks_capacity:
        basis += " Its short runs only compare the two, and each side's latencies are at its own rate."
    described = [f"{side.name}: {settings_text(result, side)}." for side in sides if result.knows_settings]
    table = Table("metric", [*(side.name for side in sides), "change"], rows)
    return Section("The closing contest", [table, *described, basis])


def _limits(binding: BindingLimit) -> Section:
    rows = []
    for record in binding.limits:
        value, limit = amounts(Gate(record.name, False, record.value, record.limit))
        cells = [f"{bound_of(record.name)} {limit}", value, f"{record.failed} of {record.trials}"]
        rows.append(Row(record.name, cells))
    table = Table("gate", ["limit", "best value", "trials that fail it"], rows)
    return Section("Limits that were missed", [table], leads=True)


def _front(result: TuneResult) -> Iterator[Section]:
    if not result.pareto:
        return
    knobs, speeds = result.searched_knobs, ("output_tok_s_per_gpu", "user_tok_s")
    rows = [
        Row(
            point.name,
            [
                f"{point.config}.yaml",
                *(figure(point.metrics[key]) for key in speeds),
                *(as_shown(result.settings_of(point)[knob.name]) for knob in knobs),
            ],
        )
        for point in result.pareto
    ]
    table = Table("trial", ["config", *map(label_of, speeds), *(knob.title for knob in knobs)], rows)
    yield Section("Pareto front", [table, "The figures are from each point's second run."], leads=True)


def _suspects(result: TuneResult) -> Iterator[Section]:
    if sizes := result.graphs.suspect_sizes:
        yield Section(
            "Graph sizes left out", [f"These failed a gate, or ran too little to be trusted: {sizes}."]
        )


def _left_out(result: TuneResult) -> Iterator[Section]:
    lines = [f"{settings_text(result, each)}: {each.failure}." for each in result.refused]
    more = [f"result.json lists {len(lines) - _MOST_LEFT_OUT} more."] if len(lines) > _MOST_LEFT_OUT else []
    if lines:
        yield Section("Left out before loading", [*lines[:_MOST_LEFT_OUT], *more])


def _trials(result: TuneResult, contenders: Sequence[str]) -> Iterator[Section]:
    trials = named_trials(result)
    listed = [name for number, name in enumerate(trials) if number < _MOST_TRIALS or name in contenders]
    if not listed:
        return
    arms = [trial_arm(result, name, trials[name]) for name in listed]
    title = (
        f"Trials ({len(trials)})"
        if len(listed) == len(trials)
        else f"Trials ({len(listed)} of {len(trials):,})"
    )
    remarks = ["Each trial's first run, in the search."]
    if result.server_starts:
        remarks.append(
            f"The study started its server {counted(result.server_starts, 'time')}. A trial on a server that "
            "was changed live is an estimate."
        )
    if stale := sum(bool(trial.stale) for trial in trials.values()):
        remarks.append(
            f"Stale: {counted(stale, 'trial')} measured with other code, with no part in the verdict."
        )
    table = arms_table("trial", arms, result.objective[1:])
    yield Section(title, [*remarks, table], in_terminal=False, is_folded=True)
