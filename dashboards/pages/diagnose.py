"""The report of `diagnose`."""

import shlex
from dataclasses import replace
from pathlib import Path

from servetune.dashboards.base.numbers import figure
from servetune.dashboards.base.page import Decision, Findings, Row, Section, Status, Table
from servetune.dashboards.pages import measure
from servetune.dashboards.sections.arms import Arm, arms_sheet
from servetune.dashboards.sections.charts import serving_charts
from servetune.dashboards.sections.commands import SavedConfig, advice_after_failing
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.gates import gates_section, tally
from servetune.dashboards.sections.serving import metrics_section
from servetune.tuner.trials.results.serving import DiagnoseResult, FailedExperiment, MeasuredExperiment


def findings(result: DiagnoseResult, folder: Path) -> Findings:
    rows = [_row(result, tried) for tried in result.experiments]
    table = Table("variable", ["acceptance length", "its control", "change"], rows, "drop")
    untested = [f"Not tested: {variable}, since {reason}." for variable, reason in result.untested.items()]
    sections = [
        Section("Experiments", [table, *untested], leads=True),
        *gates_section(result.gates, "Gates of the config as given"),
        replace(metrics_section(result.metrics, "Metrics of the config as given"), in_terminal=False),
    ]
    context, sheet = shared_context([(result, result.config)]), arms_sheet([own_arm(result)])
    return Findings(context, _decision(result, folder), sections, [*serving_charts(result)], sheet)


def own_arm(result: DiagnoseResult) -> Arm:
    arm = measure.own_arm(result)
    return replace(arm, badge=Status("acceptance drops", "bad")) if result.dropped else arm


def _row(result: DiagnoseResult, tried: MeasuredExperiment | FailedExperiment) -> Row:
    name = "remedy, again" if tried.stage == "remedy" else tried.variable
    change = " ".join(tried.overrides) or "-"
    if isinstance(tried, FailedExperiment):
        return Row(name, ["-", "-", change], Status(f"run failed: {tried.failure}", "bad"))
    if tried.drop_gone:
        status = Status("gone", "good")
    elif result.dropped:
        status = Status("there", "bad")
    else:
        status = Status("none" if result.is_tested else "too few rounds to tell")
    return Row(name, [figure(tried.acceptance_length), figure(tried.control_length), change], status)


def _decision(result: DiagnoseResult, folder: Path) -> Decision:
    saved, suspect = SavedConfig(folder, result.config_file, result.config), result.experiments[0]
    assert isinstance(suspect, MeasuredExperiment)
    lengths = f"The acceptance length is {figure(suspect.acceptance_length)}"
    if result.is_tested:
        lengths += f", and that of the same head on the plainest path is {figure(suspect.control_length)}"
    grounds, gates = [f"{lengths}."], tally(result.gates, result.provisional)
    if result.cause:
        grounds += [
            f"The drop depends on {', '.join(result.conditions)}.",
            f"These overrides remove it: {shlex.join(result.remedy)}",
        ]
        steps = saved.step("Measure it with the remedy", "measure", *result.remedy)
        return Decision("bad", f"Acceptance drops: change {result.cause}", [*grounds, gates], steps)
    if result.dropped or not result.is_tested:
        longer = f"workload.max_tokens={2 * result.config.workload.max_tokens}"
        steps = saved.step("Diagnose it on longer answers", "diagnose", longer)
        if not result.dropped:
            return Decision(
                "plain", "Too few rounds to tell whether acceptance drops", [*grounds, gates], steps
            )
        if result.conditions:
            grounds.append(f"Changing {', '.join(result.conditions)} helped once, but not on a second run.")
        return Decision(
            "bad", "Acceptance drops, and no single change brings it back", [*grounds, gates], steps
        )
    if failed := [gate for gate in result.gates if not gate.passed]:
        grounds += [*measure.misses(result), gates, *advice_after_failing(failed)]
        steps = saved.step("Measure it again", "measure")
        return Decision("bad", "Acceptance matches its control, but a gate fails", grounds, steps)
    steps = saved.step(
        "Tune it" if result.knows_settings else "Measure it", "tune" if result.knows_settings else "measure"
    )
    return Decision("plain", "Acceptance has not dropped", [*grounds, gates], steps)
