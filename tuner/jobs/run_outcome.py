"""How a run ended, in its MLflow name, tags and metrics, so that a list of runs shows it."""

from collections.abc import Sequence
from dataclasses import asdict

from servetune.tuner.tracking.runs import TrackedRun
from servetune.tuner.trials.findings import Gain, Gate
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.capacity import CapacityResult
from servetune.tuner.trials.results.serving import CompareResult, DiagnoseResult, GatedResult
from servetune.tuner.trials.results.tuning import TuneResult


def show_gates(run: TrackedRun, gates: Sequence[Gate], provisional: bool = False) -> None:
    _tag_gates(run, gates, provisional)
    if not all(gate.passed for gate in gates):
        show_in_name(run, "fails gates")


def show_outcome(run: TrackedRun, result: Result) -> None:
    if isinstance(result, CompareResult):
        _show_comparison(run, result)
        return
    run.log(metrics=result.metrics)
    if isinstance(result, TuneResult):
        _show_study(run, result)
    elif isinstance(result, DiagnoseResult):
        _show_diagnosis(run, result)
    elif isinstance(result, CapacityResult) and result.is_sound:
        _tag_gates(run, result.gates, result.provisional)
        show_in_name(run, f"{result.capacity.rate:.4g} requests/s")
    elif isinstance(result, GatedResult):
        show_gates(run, result.gates, result.provisional)


def show_in_name(run: TrackedRun, outcome: str) -> None:
    """Before the settings, since the UI cuts a long name short."""
    subject, colon, settings = run.name.partition(": ")
    run.rename(f"{subject} [{outcome}]{colon}{settings}")
    run.tag("outcome", outcome)


def _tag_gates(run: TrackedRun, gates: Sequence[Gate], provisional: bool) -> None:
    if failed := [gate.name for gate in gates if not gate.passed]:
        run.tag("gates", "failed")
        run.tag("failed_gates", ", ".join(failed))
    elif any(gate.is_a_test for gate in gates):
        run.tag("gates", "provisional" if provisional else "passed")


def _log_gain(run: TrackedRun, gain: Gain) -> None:
    run.log(metrics={f"gain_{name}": value for name, value in asdict(gain).items()})


def _show_study(run: TrackedRun, result: TuneResult) -> None:
    _tag_gates(run, result.gates, result.provisional)
    run.tag("verdict", result.verdict)
    show_in_name(run, "interrupted" if result.interrupted else result.verdict.replace("_", " "))
    run.tag("trial", result.described_trial)
    if result.confirmation:
        _log_gain(run, result.confirmation.gain)
    if result.binding:
        run.tag("binding", result.binding.name)


def _show_diagnosis(run: TrackedRun, result: DiagnoseResult) -> None:
    _tag_gates(run, result.gates, result.provisional)
    if result.cause:
        run.tag("cause", result.cause)
        run.tag("remedy", " ".join(result.remedy))
        show_in_name(run, f"cause {result.cause}")
    else:
        show_in_name(
            run, "cause not found" if result.dropped else "no drop" if result.is_tested else "untested"
        )


def _show_comparison(run: TrackedRun, result: CompareResult) -> None:
    """Its metrics are the winner's. Each side's own are in its child runs."""
    _tag_gates(run, result.gates, result.provisional)
    winner = result.winner
    if not winner:
        show_in_name(run, "no winner")
        return
    run.tag("winner", winner.name)
    run.log(metrics=winner.metrics)
    _log_gain(run, winner.gain)
    show_in_name(run, f"keep {winner.name}" if winner is result.sides[0] else f"{winner.name} wins")
