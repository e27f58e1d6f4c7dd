"""What a report leads with: what to deploy, and on what grounds."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from servetune.dashboards.parts import Result, figure
from servetune.dashboards.serving import graph_list
from servetune.dashboards.tuning import verdict_text


@dataclass(frozen=True)
class Decision:
    tone: Literal["good", "plain", "bad"]
    headline: str
    grounds: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)


def interval(gain: Result) -> str:
    return f"{gain['mean']:+.1%} (95% interval {gain['low']:+.1%} to {gain['high']:+.1%})"


def warnings_of(result: Result) -> list[str]:
    environment = result["environment"]
    found = (
        environment.get("fault")
        and f"fault={environment['fault']} is injected: these figures show a deliberate defect.",
        environment.get("caveat"),
        environment["weights"] == "random" and "The weights are random. Only the timings mean anything.",
    )
    return [warning for warning in found if warning]


def decision_of(result: Result, folder: Path) -> Decision | None:
    decide = {"tune": _tune, "measure": _measure, "compare": _compare, "diagnose": _diagnose}.get(
        result["command"]
    )
    return decide(result, folder) if decide else None


def _gates(result: Result) -> str:
    gates = result["gates"]
    if failed := [gate["name"] for gate in gates if not gate["passed"]]:
        return f"Gates: {len(failed)} of {len(gates)} FAILED ({', '.join(failed)})."
    basis = " No recorded reference stands behind them." * result["provisional"]
    return f"Gates: {len(gates)} of {len(gates)} passed.{basis}" if gates else "Gates: none was set."


def _is_sound(result: Result) -> bool:
    has_failed = result.get("verdict") == "infeasible" or not all(gate["passed"] for gate in result["gates"])
    return not (has_failed or result["environment"].get("fault") or result.get("dropped"))


def _export(result: Result, folder: Path) -> list[str]:
    backend = result["config"]["backend"]
    target = "vllm" if backend["name"] == "builtin" else backend["name"]
    command = shlex.join(["servetune", "export", f"export.from={folder}", f"export.target={target}"])
    return [command] if _is_sound(result) and not backend["url"] else []


def _measure(result: Result, folder: Path) -> Decision:
    metrics = result["metrics"]
    drafts = f", acceptance length {figure(length)}" if (length := metrics.get("acceptance_length")) else ""
    figures = f"{figure(metrics['output_tok_s'])} output tokens/s{drafts}"
    grounds = [
        "One run of one config: there is no gain to state. `compare` and `tune` measure one.",
        _gates(result),
    ]
    if not _is_sound(result):
        return Decision("bad", "Do not deploy this config", [f"{figures}.", _gates(result)])
    return Decision("plain", figures, grounds, _export(result, folder))


def _tune(result: Result, folder: Path) -> Decision:
    best, confirmation, grounds = result["best"], result["confirmation"], [verdict_text(result).plain]
    if best and not result["config"]["backend"]["url"]:
        tiles = sum(found["kept"] for found in result["tiles"]) * (result["verdict"] == "improved")
        grounds.append(
            f"Graphs {graph_list(best['graphs'], best['draft_length'])}; batch {best['max_batch']}; "
            f"prefill chunk {best['prefill_chunk']}{f'; tiles tuned for {tiles} shapes' * bool(tiles)}."
        )
    measure = "goodput" if "goodput_req_s" in result["objective"] else "throughput"
    if confirmation:
        grounds.append(
            f"The tuned config's {measure} against the default's: {interval(confirmation['gain'])}, over "
            f"{len(confirmation['tuned']['repeats'])} interleaved pairs of fresh runs."
        )
    if binding := result["binding"]:
        grounds.append(f"{binding['name']} binds: the closest trial is {binding['miss']:.1%} off.")
    grounds.append(_gates(result))
    if not _is_sound(result):
        return Decision("bad", "Nothing here should be deployed", grounds)
    if result["verdict"] != "improved":
        headline = "Interrupted: no gain is confirmed" if result["interrupted"] else "Keep the default config"
        return Decision("plain", headline, grounds, _export(result, folder))
    gain = confirmation["gain"]
    reason = f"{gain['mean']:+.1%} {measure}" if gain["low"] > 0 else "the default fails its gates"
    return Decision("good", f"Deploy the tuned config: {reason}", grounds, _export(result, folder))


def _compare(result: Result, _: Path) -> Decision:
    first, *others = result["sides"]

    def passes(side: Result) -> bool:
        is_faulty = side["config_difference"].get("fault", [result["config"]["fault"]])[-1] != "none"
        failed = (g for g in result["gates"] if not g["passed"] and g["name"].startswith(f"{side['name']}: "))
        return not (is_faulty or any(failed))

    def gain(side: Result) -> Result:
        return side["change"]["output_tok_s"]

    grounds = [f"Throughput of {s['name']} against {first['name']}: {interval(gain(s))}." for s in others]
    grounds += [f"Each ran {len(first['repeats'])} times, in turns.", _gates(result)]
    ranked = sorted(filter(passes, others), key=lambda side: gain(side)["mean"], reverse=True)
    if winner := next((side for side in ranked if gain(side)["low"] > 0), None):
        return Decision("good", f"Deploy {winner['name']}: {gain(winner)['mean']:+.1%} throughput", grounds)
    if passes(first):
        return Decision("plain", f"Keep {first['name']}: nothing sound is shown to be faster", grounds)
    if ranked:
        return Decision("good", f"Deploy {ranked[0]['name']}: {first['name']} fails its gates", grounds)
    return Decision("bad", "Nothing here should be deployed", grounds)


def _diagnose(result: Result, _: Path) -> Decision:
    if not result["dropped"]:
        return Decision(
            "plain", "Acceptance has not dropped", ["The config accepts as many drafts as its control."]
        )
    if not result["cause"]:
        return Decision("bad", "Acceptance drops, and no single change brings it back", [_gates(result)])
    grounds = [f"The drop depends on {', '.join(result['conditions'])}. These overrides remove it:"]
    return Decision(
        "bad", f"Acceptance drops: change {result['cause']}", grounds, [shlex.join(result["remedy"])]
    )


def sweep_decision(sweep: Result, folder: Path) -> Decision:
    jobs = sweep["jobs"]
    served = [job for job in jobs if job["result"] and "output_tok_s" in job["result"]["metrics"]]
    sound = [job for job in served if _is_sound(job["result"])]
    ended = sum(job["exit_code"] == 0 for job in jobs)
    grounds = [f"{ended} of {len(jobs)} jobs ended well."]
    if not sound:
        return (
            Decision("bad", "Nothing here should be deployed", grounds)
            if served
            else Decision("plain", grounds[0])
        )
    best = max(sound, key=lambda job: job["result"]["metrics"]["output_tok_s"])
    speed = figure(best["result"]["metrics"]["output_tok_s"])
    grounds.append(
        f"It served {speed} output tokens/s. Jobs run once, so no gain is stated: `compare` measures one."
    )
    commands = _export(best["result"], folder / best["folder"]) if sweep["command"] != "compare" else []
    return Decision(
        "plain",
        f"Fastest that passes its gates: {best['label'] or 'job ' + best['folder']}",
        grounds,
        commands,
    )
