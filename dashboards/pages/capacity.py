"""The report of `capacity`."""

from pathlib import Path

from servetune.dashboards.base.numbers import counted
from servetune.dashboards.base.page import Cell, Decision, Findings
from servetune.dashboards.pages.measure import misses
from servetune.dashboards.sections.capacity import answer, capacity_charts, curve_section, rate_text
from servetune.dashboards.sections.commands import SavedConfig, export_step
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.gates import gates_section, tally
from servetune.tuner.trials.results.capacity import Capacity, CapacityResult

_OF_ONE_PASS = "These are of one more pass over the workload, at the rate that was found."


def findings(result: CapacityResult, folder: Path) -> Findings:
    capacity = result.capacity
    sections = [
        curve_section(capacity, leads=True),
        *gates_section(result.gates, remarks=[_OF_ONE_PASS] if capacity.rate else []),
    ]
    context, charts = shared_context([(result, result.config)]), capacity_charts(capacity, result.config)
    return Findings(context, _decision(result, folder), sections, [*charts], _sheet(capacity))


def _decision(result: CapacityResult, folder: Path) -> Decision:
    capacity, config = result.capacity, result.config
    saved = SavedConfig(folder, result.config_file, config)
    if not capacity.rate:
        alone = (
            "workload.rate=null",
            "workload.replay=false",
            "workload.burstiness=1",
            "workload.concurrency=1",
        )
        steps = saved.step("Measure one request at a time", "measure", *alone)
        return Decision("bad", "No rate keeps the limits", [capacity.why_none(config.goodput)], steps)
    headline = (
        f"One replica holds {'' if capacity.high else 'at least '}{rate_text(capacity.rate)} requests/s"
    )
    if capacity.replicas:
        headline += f", so your demand needs {counted(capacity.replicas, 'replica')}"
    grounds = [*answer(capacity, config), *misses(result)]
    grounds += [tally(result.gates, result.provisional)] if result.gates else []
    clients = f"workload.concurrency={min(config.workload.requests, config.most_in_flight)}"
    steps = saved.step(
        "Measure it at that rate", "measure", f"workload.rate={max(capacity.rate, 1e-3):.4g}", clients
    )
    if not result.is_sound:
        cause = f"it fails {result.failed_gates[0]}" if result.failed_gates else "it ran with a fault"
        return Decision("bad", f"Do not deploy this config: {cause}", grounds, steps)
    tune = saved.step("Tune it for capacity", "tune") if result.knows_settings else []
    export = export_step(result, folder, config, "Export it")
    return Decision("plain", headline, grounds, [*tune, *saved.serve_step(), *export, *steps])


def _sheet(capacity: Capacity) -> list[list[Cell]]:
    rows = [{k: v for k, v in point.plain().items() if k != "percentile_ms"} for point in capacity.curve]
    headers = list(dict.fromkeys(key for row in rows for key in row))
    return [[*headers], *([row.get(header) for header in headers] for row in rows)]
