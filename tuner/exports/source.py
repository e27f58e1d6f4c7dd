"""The config that a finished run stands behind, if it may be deployed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.results import holds_a_sweep, read_result
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.serving import ComparedSide, CompareResult, ServingResult
from servetune.tuner.trials.results.tuning import TuneResult
from servetune.vllm_plugin.names import TILES_VARIABLE

_CPU_WARNING = (
    "This config was measured on a CPU. Its graph sizes, draft length and limits do not carry over to a GPU. "
    "Tune on the GPU that will serve it."
)
_FAILED_GATE = "failed the gate {}. Export a run that passes its gates"


@dataclass(frozen=True)
class Source:
    folder: Path
    result: ServingResult | CompareResult
    config: Config
    metrics: Metrics
    side: ComparedSide | None = None
    tiles_file: str = "tiles.json"

    @property
    def warnings(self) -> list[str]:
        """The run's own come first, and `unconfirmed` leads them."""
        result, environment = self.result, self.result.environment
        own = sorted(result.warnings, key=lambda warning: warning.code != "unconfirmed")
        is_interrupted = isinstance(result, TuneResult) and result.interrupted
        found = {
            "The search was interrupted, and no gain was confirmed.": is_interrupted,
            **{f"{warning.text} ({warning.code})": True for warning in own},
            _CPU_WARNING: environment.device_type == "cpu",
            "It was timed on random weights.": self.config.model.random_weights,
        }
        return [warning for warning, holds in found.items() if holds]

    @property
    def tile_table(self) -> Path | None:
        """That which our GEMM had inside the engine: the study's own, or else the user's."""
        tuned, given = self.folder / self.tiles_file, self.config.backend.env.get(TILES_VARIABLE)
        if tuned.exists():
            return tuned
        table = given or self.config.gemm.tiles
        return None if table in (None, "shipped") else Path(str(table))

    @property
    def summary(self) -> str:
        engine = "servetune's own runtime" if self.result.ran_on_our_runtime else self._backend
        what = self.side.name if self.side else "it"
        return f"`{self.result.command}` measured {what} on {self.result.environment.device}, with {engine}."

    @property
    def provenance(self) -> dict[str, Any]:
        kept = {"command", "environment", "gates", "provisional", "verdict", "mlflow_run_id", "warnings"}
        record = self.result.model_dump(mode="json", include=kept)
        side = {"side": self.side.name} if self.side else {}
        return {"folder": str(self.folder), "metrics": self.metrics} | side | record

    @property
    def _backend(self) -> str:
        """A comparison's environment is that of its first side."""
        return self.config.backend.name if self.side else self.result.environment.backend


def exportable(folder: Path, which: str, defaults: Config) -> Source:
    """`which` is best, pareto-N or side-N."""
    if holds_a_sweep(folder):
        raise BadInput(f"export.from: {folder} is a sweep. Name one of its jobs, such as {folder / '0'}.")
    result = read_result(folder, "export.from", defaults)
    if isinstance(result, CompareResult):
        return _side_of(folder, result, which)
    front = result.pareto if isinstance(result, TuneResult) else []
    point = next((point for point in front if point.config == which), None)
    if which != "best" and not point:
        raise BadInput(f"export.config: {folder} has no {which}. Name a point of its front, or best.")
    if not isinstance(result, ServingResult):
        raise BadInput(
            f"export.from: {folder} is from `{result.command}`, which has no one config. "
            "Export a run of `measure`, `tune` or `compare`."
        )
    if reason := _never_exported(result.config) or (None if point else _unsound(result)):
        raise BadInput(f"export.from: {folder} {reason}.")
    if point and isinstance(result, TuneResult):  # only feasible trials reach the front
        return Source(
            folder, result, result.config_of(point), point.metrics, tiles_file=f"{which}-tiles.json"
        )
    return Source(folder, result, result.served_config, result.metrics)


def _side_of(folder: Path, result: CompareResult, which: str) -> Source:
    sides = {f"side-{number}": side for number, side in enumerate(result.sides)}
    if which != "best" and which not in sides:
        raise BadInput(f"export.config: {folder} has no {which}. Name one of best, {', '.join(sides)}.")
    side = sides.get(which) or result.winner
    if not side:
        raise BadInput(
            f"export.from: every side of {folder} failed a gate or ran with a fault. "
            "Export a run that passes its gates."
        )
    config = result.config_of(side)
    failed = (_FAILED_GATE.format(gate.name) for gate in result.gates_of(side) if not gate.passed)
    if reason := _never_exported(config) or next(failed, None):
        raise BadInput(f"export.from: the side {side.name} of {folder} {reason}.")
    return Source(folder, result, config, side.metrics, side)


def _never_exported(config: Config) -> str | None:
    if config.fault != "none":
        return f"ran with fault={config.fault}, and is never exported. Run it again with fault=none"
    if config.backend.url:
        return "measured a running server, whose settings it does not know. Let servetune start the server"
    return None


def _unsound(result: ServingResult) -> str | None:
    if result.is_sound:
        return None
    if isinstance(result, TuneResult) and result.verdict == "infeasible":
        return "found no config that passes its gates. Loosen them, or widen the search"
    return _FAILED_GATE.format(next(iter(result.failed_gates), "acceptance_length"))
