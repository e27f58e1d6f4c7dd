"""What a report leads with: what to deploy, and on what grounds."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from servetune.dashboards.parts import figure
from servetune.dashboards.tuning import settings_text, verdict_text
from servetune.tuner.trials.findings import Gain
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.serving import (
    CompareResult,
    DiagnoseResult,
    GatedResult,
    ServingResult,
)
from servetune.tuner.trials.results.sweep import SweepResult
from servetune.tuner.trials.results.tuning import TuneResult


@dataclass(frozen=True)
class Decision:
    tone: Literal["good", "plain", "bad"]
    headline: str
    grounds: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)


def interval(gain: Gain) -> str:
    return f"{gain.mean:+.1%} (95% interval {gain.low:+.1%} to {gain.high:+.1%})"


def warnings_of(result: Result) -> list[str]:
    environment = result.environment
    found = (
        environment.fault
        and f"fault={environment.fault} is injected: these figures show a deliberate defect.",
        environment.caveat,
        environment.weights == "random" and "The weights are random. Only the timings mean anything.",
    )
    return [*(warning.text for warning in result.warnings), *(label for label in found if label)]


def decision_of(result: Result, folder: Path) -> Decision | None:
    match result:
        case TuneResult():
            return _tune(result, folder)
        case DiagnoseResult():
            return _diagnose(result)
        case CompareResult():
            return _compare(result)
        case ServingResult():
            return _measure(result, folder)
    return None


def _gates(result: GatedResult) -> str:
    gates = result.gates
    if failed := result.failed_gates:
        return f"Gates: {len(failed)} of {len(gates)} FAILED ({', '.join(failed)})."
    basis = " No recorded reference stands behind them." if result.provisional else ""
    return f"Gates: {len(gates)} of {len(gates)} passed.{basis}" if gates else "Gates: none was set."


def _export(result: Result, folder: Path) -> list[str]:
    backend = result.config.backend
    target = "vllm" if backend.name == "builtin" else backend.name
    command = shlex.join(["servetune", "export", f"export.from={folder}", f"export.target={target}"])
    return [command] if result.is_sound and result.knows_settings else []


def _measure(result: ServingResult, folder: Path) -> Decision:
    metrics = result.metrics
    length = metrics.get("acceptance_length")
    drafts = f", acceptance length {figure(length)}" if length else ""
    figures = f"{figure(metrics['output_tok_s'])} output tokens/s{drafts}"
    grounds = [
        "One run of one config: there is no gain to state. `compare` and `tune` measure one.",
        _gates(result),
    ]
    if not result.is_sound:
        return Decision("bad", "Do not deploy this config", [f"{figures}.", _gates(result)])
    return Decision("plain", figures, grounds, _export(result, folder))


def _tune(result: TuneResult, folder: Path) -> Decision:
    confirmation, grounds = result.confirmation, [verdict_text(result).plain]
    if result.best and result.knows_settings:
        kept = sum(bool(found.kept) for found in result.tiles) if result.verdict == "improved" else 0
        tiles = f"; tiles tuned for {kept} shapes" if kept else ""
        grounds.append(f"Graphs {settings_text(result, result.best)}{tiles}.")
    measure = "goodput" if "goodput_req_s" in result.objective else "throughput"
    if confirmation:
        grounds.append(
            f"The tuned config's {measure} against the default's: {interval(confirmation.gain)}, over "
            f"{len(confirmation.tuned.repeats)} interleaved pairs of fresh runs."
        )
    if binding := result.binding:
        grounds.append(f"{binding.name} binds: the closest trial is {binding.miss:.1%} off.")
    grounds.append(_gates(result))
    if not result.is_sound:
        return Decision("bad", "Nothing here should be deployed", grounds)
    if not (confirmation and result.verdict == "improved"):
        headline = "Interrupted: no gain is confirmed" if result.interrupted else "Keep the default config"
        return Decision("plain", headline, grounds, _export(result, folder))
    gain = confirmation.gain
    reason = f"{gain.mean:+.1%} {measure}" if gain.is_real else "the default fails its gates"
    return Decision("good", f"Deploy the tuned config: {reason}", grounds, _export(result, folder))


def _compare(result: CompareResult) -> Decision:
    first, *others = result.sides

    grounds = [f"Throughput of {side.name} against {first.name}: {interval(side.gain)}." for side in others]
    grounds += [f"Each ran {len(first.repeats)} times, in turns.", _gates(result)]
    winner = result.winner
    if not winner:
        return Decision("bad", "Nothing here should be deployed", grounds)
    if winner is first:
        return Decision("plain", f"Keep {first.name}: nothing sound is shown to be faster", grounds)
    if winner.gain.is_real:
        return Decision("good", f"Deploy {winner.name}: {winner.gain.mean:+.1%} throughput", grounds)
    return Decision("good", f"Deploy {winner.name}: {first.name} fails its gates", grounds)


def _diagnose(result: DiagnoseResult) -> Decision:
    if not result.dropped:
        return Decision(
            "plain", "Acceptance has not dropped", ["The config accepts as many drafts as its control."]
        )
    if not result.cause:
        return Decision("bad", "Acceptance drops, and no single change brings it back", [_gates(result)])
    grounds = [f"The drop depends on {', '.join(result.conditions)}. These overrides remove it:"]
    return Decision("bad", f"Acceptance drops: change {result.cause}", grounds, [shlex.join(result.remedy)])


def sweep_decision(sweep: SweepResult, folder: Path) -> Decision:
    served = [(job, job.result) for job in sweep.jobs if job.result and "output_tok_s" in job.result.metrics]
    sound = [(job, result) for job, result in served if result.is_sound]
    ended = sum(job.exit_code == 0 for job in sweep.jobs)
    grounds = [f"{ended} of {len(sweep.jobs)} jobs ended well."]
    if not served:
        return Decision("plain", grounds[0])
    if not sound:
        return Decision("bad", "Nothing here should be deployed", grounds)
    best, result = max(sound, key=lambda pair: pair[1].metrics["output_tok_s"] or 0)
    speed = figure(result.metrics["output_tok_s"])
    grounds.append(
        f"It served {speed} output tokens/s. Jobs run once, so no gain is stated: `compare` measures one."
    )
    commands = _export(result, folder / best.folder) if isinstance(result, ServingResult) else []
    return Decision(
        "plain", f"Fastest that passes its gates: {best.label or 'job ' + best.folder}", grounds, commands
    )
