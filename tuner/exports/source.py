"""The config that a finished run stands behind, if it may be deployed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config import auto
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs import run_folder
from servetune.tuner.search.serving.space import Knobs

_CPU_WARNING = (
    "This config was measured on a CPU. Its graph sizes, draft length and limits do not carry over to a GPU. "
    "Tune on the GPU that will serve it."
)


@dataclass(frozen=True)
class Source:
    folder: Path
    result: dict[str, Any]
    config: Config
    metrics: dict[str, float | None]

    @property
    def warnings(self) -> list[str]:
        environment = self.result["environment"]
        found = {
            _CPU_WARNING: environment["device_type"] == "cpu",
            "It was timed on random weights.": environment["weights"] == "random",
            "The search was interrupted, and no gain was confirmed.": self.result.get("interrupted"),
        }
        return [warning for warning, holds in found.items() if holds]

    @property
    def summary(self) -> str:
        environment = self.result["environment"]
        engine = "servetune's own runtime" if environment["backend"] == "builtin" else environment["backend"]
        return f"`{self.result['command']}` measured it on {environment['device']}, with {engine}."

    @property
    def provenance(self) -> dict[str, Any]:
        kept = ("command", "environment", "gates", "provisional", "verdict", "mlflow_run_id")
        return {"folder": str(self.folder), "metrics": self.metrics} | {
            key: self.result[key] for key in kept if key in self.result
        }


def exportable(folder: Path, which: str, defaults: Mapping[str, Any]) -> Source:
    """`which` is best or pareto-N. `defaults` fill the keys that are newer than the run."""
    if (folder / run_folder.SWEEP_FILE).exists():
        raise BadInput(f"export.from: {folder} is a sweep. Name one of its jobs, such as {folder / '0'}.")
    result = run_folder.read_result(folder, "export.from")
    try:
        point = next((point for point in result.get("pareto", ()) if point["config"] == which), None)
        if which != "best" and not point:
            raise BadInput(f"export.config: {folder} has no {which}. Name a point of its front, or best.")
        if objection := _objection(result, is_a_point=bool(point)):
            raise BadInput(f"export.from: {folder} {objection}.")
        stored = {
            key: {**value, **result["config"].get(key, {})}
            if isinstance(value, dict)
            else result["config"].get(key, value)
            for key, value in auto.settle(defaults).plain().items()
        }
        config = Config.model_validate(stored)
        if settings := point or result.get("best"):
            config = Knobs.stored(settings).applied_to(config)
        source = Source(folder, result, config, (point or result)["metrics"])
        _ = source.warnings, source.summary, result["stored_as"], result["model_type"]
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        cause = " ".join(repr(error).split())[:200]
        raise BadInput(
            f"export.from: {folder} holds a result that is not whole ({cause}). Run it again."
        ) from None
    return source


def _objection(result: Mapping[str, Any], is_a_point: bool) -> str | None:
    config, failed = result["config"], [gate["name"] for gate in result["gates"] if not gate["passed"]]
    if result["command"] not in ("tune", "measure", "diagnose"):
        return f"is from `{result['command']}`, which has no one config. Export a run of `measure` or `tune`"
    if config["fault"] != "none":
        return f"ran with fault={config['fault']}, and is never exported. Run it again with fault=none"
    if config["backend"]["url"]:
        return "measured a running server, whose settings it does not know. Let servetune start the server"
    if is_a_point:  # only feasible trials reach the front
        return None
    if result.get("verdict") == "infeasible":
        return "found no config that passes its gates. Loosen them, or widen the search"
    if failed or result.get("dropped"):
        return (
            f"failed the gate {next(iter(failed), 'acceptance_length')}. Export a run that passes its gates"
        )
    return None
