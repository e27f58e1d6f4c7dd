"""The report of `measure`."""

from pathlib import Path

from servetune.dashboards.base.numbers import figure
from servetune.dashboards.base.page import Decision, Findings, Section
from servetune.dashboards.sections.arms import FAULTY, Arm, arms_sheet, arms_table
from servetune.dashboards.sections.charts import serving_charts
from servetune.dashboards.sections.commands import (
    SavedConfig,
    advice_after_failing,
    export_step,
    steps_after_failing,
)
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.gates import gates_section, miss_text, status_of, tally
from servetune.dashboards.sections.serving import acceptance_section, metrics_section, runtime_section
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.serving import ServingResult

_MOST_MISSES = 3  # in the decision; the table has them all


def findings(result: ServingResult, folder: Path) -> Findings:
    arms = [own_arm(result)]
    sections = [
        Section("Result", [arms_table("run", arms)], leads=True, in_terminal=False),
        *gates_section(result.gates),
        metrics_section(result.metrics),
        *acceptance_section(result.acceptance),
        *runtime_section(result),
    ]
    context = shared_context([(result, result.config)])
    return Findings(context, _decision(result, folder), sections, [*serving_charts(result)], arms_sheet(arms))


def own_arm(result: Result) -> Arm:
    badge = FAULTY if result.environment.fault else None
    return Arm(result.command, result.config, result.metrics, status_of(result.gates), badge)


def misses(result: Result) -> list[str]:
    failed = [gate for gate in result.gates if not gate.passed]
    return [f"Failed: {miss_text(gate)}." for gate in failed[:_MOST_MISSES]]


def _decision(result: ServingResult, folder: Path) -> Decision:
    saved, gates = (
        SavedConfig(folder, result.config_file, result.config),
        tally(result.gates, result.provisional),
    )
    length = result.metrics.get("acceptance_length")
    figures = f"{figure(result.metrics['output_tok_s'])} output tokens/s"
    figures += f", acceptance length {figure(length)}" if length else ""
    again = saved.step("Measure it again", "measure")
    if failed := [gate for gate in result.gates if not gate.passed]:
        headline = f"Do not deploy this config: it fails {', '.join(result.failed_gates[:_MOST_MISSES])}"
        grounds = [*misses(result), gates, *advice_after_failing(failed)]
        return Decision("bad", headline, grounds, [*steps_after_failing(failed, saved), *again])
    if result.environment.fault:
        steps = saved.step("Measure it without the fault", "measure", with_fault=False)
        return Decision(
            "bad", "Do not deploy this config: it ran with a fault", [f"{figures}.", gates], steps
        )
    grounds = [gates]
    if not any(gate.speed for gate in result.gates):
        grounds.append("This is one run of one config, so there is no gain to state.")
    if result.acceptance and result.provisional and not result.gates:
        grounds.append("Its acceptance is provisional: gates.reference would test it against a recorded run.")
    tune = saved.step("Tune it", "tune") if result.knows_settings else []
    export = export_step(result, folder, result.config, "Export it")
    return Decision("plain", figures, grounds, [*tune, *saved.serve_step(), *export, *again])
