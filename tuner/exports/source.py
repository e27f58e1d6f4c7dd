"""The config that a finished run stands behind, if it may be deployed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.results import SWEEP_FILE, read_result
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.serving import ServingResult
from servetune.tuner.trials.results.tuning import TuneResult

_CPU_WARNING = (
    "This config was measured on a CPU. Its graph sizes, draft length and limits do not carry over to a GPU. "
    "Tune on the GPU that will serve it."
)


@dataclass(frozen=True)
class Source:
    folder: Path
    result: ServingResult
    config: Config
    metrics: Metrics

    @property
    def warnings(self) -> list[str]:
        result, environment = self.result, self.result.environment
        is_interrupted = isinstance(result, TuneResult) and result.interrupted
        found = {
            _CPU_WARNING: environment.device_type == "cpu",
            "It was timed on random weights.": environment.weights == "random",
            "The search was interrupted, and no gain was confirmed.": is_interrupted,
        }
        return [warning for warning, holds in found.items() if holds]

    @property
    def summary(self) -> str:
        environment = self.result.environment
        engine = "servetune's own runtime" if self.result.ran_on_our_runtime else environment.backend
        return f"`{self.result.command}` measured it on {environment.device}, with {engine}."

    @property
    def provenance(self) -> dict[str, Any]:
        kept = {"command", "environment", "gates", "provisional", "verdict", "mlflow_run_id"}
        record = self.result.model_dump(mode="json", include=kept)
        return {"folder": str(self.folder), "metrics": self.metrics} | record


def exportable(folder: Path, which: str, defaults: Config) -> Source:
    """`which` is best or pareto-N."""
    if (folder / SWEEP_FILE).exists():
        raise BadInput(f"export.from: {folder} is a sweep. Name one of its jobs, such as {folder / '0'}.")
    result = read_result(folder, "export.from", defaults)
    front = result.pareto if isinstance(result, TuneResult) else []
    point = next((point for point in front if point.config == which), None)
    if which != "best" and not point:
        raise BadInput(f"export.config: {folder} has no {which}. Name a point of its front, or best.")
    if not isinstance(result, ServingResult):
        raise BadInput(
            f"export.from: {folder} is from `{result.command}`, which has no one config. "
            "Export a run of `measure` or `tune`."
        )
    if reason := _why_not(result, is_a_point=bool(point)):
        raise BadInput(f"export.from: {folder} {reason}.")
    if point and isinstance(result, TuneResult):
        return Source(folder, result, result.config_of(point), point.metrics)
    return Source(folder, result, result.served_config, result.metrics)


def _why_not(result: ServingResult, is_a_point: bool) -> str | None:
    if result.config.fault != "none":
        return f"ran with fault={result.config.fault}, and is never exported. Run it again with fault=none"
    if not result.knows_settings:
        return "measured a running server, whose settings it does not know. Let servetune start the server"
    if is_a_point or result.is_sound:  # only feasible trials reach the front
        return None
    if isinstance(result, TuneResult) and result.verdict == "infeasible":
        return "found no config that passes its gates. Loosen them, or widen the search"
    gate = next(iter(result.failed_gates), "acceptance_length")
    return f"failed the gate {gate}. Export a run that passes its gates"
