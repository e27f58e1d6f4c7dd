"""The report of `compare`."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from servetune.dashboards.base.chart import Axis, Chart, Plot, Point, Series
from servetune.dashboards.base.numbers import METRICS, bounds, figure, label_of, with_interval
from servetune.dashboards.base.page import Decision, Findings, Row, Section, Table
from servetune.dashboards.sections.arms import FAULTY, WINNER, Arm, arms_sheet, arms_table
from servetune.dashboards.sections.commands import (
    SavedConfig,
    advice_after_failing,
    export_step,
    steps_after_failing,
)
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.gates import gates_section, miss_text, status_of, tally
from servetune.dashboards.sections.serving import gemm_use
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.serving import ComparedSide, CompareResult

_TIMED = ("output_tok_s", "total_tok_s", "user_tok_s", "goodput_req_s", "ttft_ms", "tpot_ms")
_POOLED = "A gate takes the requests of all rounds together, so its value may differ from a typical round's."


def findings(result: CompareResult, folder: Path) -> Findings:
    first, *others = result.sides
    arms = [_arm(result, side) for side in result.sides]
    typical = (
        f"Speeds and latencies are those of a typical round: the geometric mean of {len(first.repeats)}. "
        "A change is their ratio."
    )
    sections = [Section("Sides", [arms_table("side", arms), typical], leads=True, in_terminal=False)]
    sections += [_comparison(result, side) for side in others]
    for side in result.sides:
        sections += gates_section(result.gates_of(side), f"Gates of {side.name}", [_POOLED])
    using_gemms = (
        (side.name, side.gemm) for side in result.sides if side.gemm and side.gemm.in_graphs != "none"
    )
    if lines := [f"{name}: {' '.join(gemm_use(gemm))}" for name, gemm in using_gemms]:
        sections.append(Section("What ran", lines))
    context = shared_context([(result, result.config_of(side)) for side in result.sides])
    return Findings(context, _decision(result, folder), sections, [*_charts(result)], arms_sheet(arms))


def own_arm(result: CompareResult) -> Arm:
    return _arm(result, result.winner or result.sides[0])


def _arm(result: CompareResult, side: ComparedSide) -> Arm:
    config = result.config_of(side)
    badge = WINNER if side is result.winner else FAULTY if config.fault != "none" else None
    return Arm(side.name, config, side.metrics, status_of(result.gates_of(side)), badge, _typical(side))


def _typical(side: ComparedSide) -> Metrics:
    """The ratio of two geometric means is the geometric mean of the rounds' ratios, which is the change."""
    rounds = {
        key: [run.get(key) or 0 for run in side.repeats] for key in side.metrics if key.startswith(_TIMED)
    }
    return {key: geometric_mean(values) for key, values in rounds.items() if all(values)}


def _comparison(result: CompareResult, side: ComparedSide) -> Section:
    first = result.sides[0]
    before, after = (each.metrics | _typical(each) for each in (first, side))
    rows = []
    for key in (key for key in METRICS if key in before or key in after):
        change = side.change.get(key)
        paired = [f"{change.mean:+.1%}", bounds(change)] if change else ["", ""]
        rows.append(Row(METRICS[key], [figure(before.get(key)), figure(after.get(key)), *paired]))
    values = [each.name.partition("=")[2] for each in (first, side)]
    table = Table(str(result.config.compare.key), [*values, "change", "95% interval"], rows)
    differences = [
        f"{key}: {json.dumps(was, ensure_ascii=False)} -> {json.dumps(now, ensure_ascii=False)}"
        for key, (was, now) in side.config_difference.items()
    ]
    return Section(f"{side.name} against {first.name}", [table, *differences])


def _charts(result: CompareResult) -> Iterator[Chart]:
    for side in (side for side in result.sides if side.change):
        points = [
            Point(
                change.mean,
                label_of(key).partition(", ")[0],
                with_interval(change),
                None,
                (change.low, change.high),
            )
            for key, change in side.change.items()
        ]
        axes = Axis("change", from_zero=True, is_share=True), Axis("", "category")
        plot = Plot(*axes, [Series("change", "dot", "blue", points)])
        caption = "With 95% intervals. For TTFT and TPOT, lower is better."
        yield Chart(f"Changes with {side.name}", caption, [plot], has_legend=False)


def _pace(first: ComparedSide, side: ComparedSide) -> str:
    gain = side.gain
    pace = "faster" if gain.is_real else "slower" if gain.high < 0 else "not shown to be faster or slower"
    if any(each.metrics.get("failed_requests") for each in (first, side)):
        pace = f"{pace}, but requests failed"
    return f"Against {first.name}, {side.name} is {pace}: throughput {with_interval(gain)}."


def _decision(result: CompareResult, folder: Path) -> Decision:
    (first, *others), winner = result.sides, result.winner
    failed = [(side, [gate for gate in result.gates_of(side) if not gate.passed]) for side in result.sides]
    grounds = [
        *(_pace(first, side) for side in others),
        f"Each side ran {len(first.repeats)} times, in turns.",
        *(f"With {side.name}, {miss_text(gates[0])}." for side, gates in failed if gates),
        tally(result.gates, result.provisional),
    ]
    if not winner:
        side, gates = min(failed, key=lambda pair: max((gate.miss for gate in pair[1]), default=0))
        saved = SavedConfig(folder, side.config_file, result.config_of(side))
        steps = steps_after_failing(gates, saved) + saved.step(f"Measure {side.name} again", "measure")
        grounds += [*advice_after_failing(gates), *([f"The closest side is {side.name}."] if gates else [])]
        return Decision("bad", "No side should be deployed", grounds, steps)
    config = result.config_of(winner)
    saved = SavedConfig(folder, winner.config_file, config)
    steps = saved.step("Run it", "measure") + saved.serve_step()
    steps += export_step(result, folder, config, "Export it")
    if winner is first:
        is_outrun = any(side.gain.is_real for side in others)
        reason = "what is faster is ruled out" if is_outrun else "nothing is shown to be faster"
        return Decision("plain", f"Keep {first.name}: {reason}", grounds, steps)
    reason = f"{winner.gain.mean:+.1%} throughput"
    if not winner.gain.is_real:
        reason = f"{first.name} fails its gates" if failed[0][1] else f"{first.name} injects a fault"
    return Decision("good", f"Deploy {winner.name}: {reason}", grounds, steps)
