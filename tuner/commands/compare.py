"""`servetune compare`: configs that differ in one variable, measured in turns on identical requests."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.comparison import config_difference, metric_changes
from servetune.tuner.analysis.gates import fixed_gates, junit_xml
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.backends.base import Backend, Loaded
from servetune.tuner.base.console import results
from servetune.tuner.cli.hydra_app import dispatch as hydra_app
from servetune.tuner.cli.overrides import as_typed
from servetune.tuner.config import auto
from servetune.tuner.config.schema import Config
from servetune.tuner.config.validation import EXPECTED, suggestion
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.start import open_job
from servetune.tuner.jobs.tile_check import checked_tiles
from servetune.tuner.trials.trial import GateFailed, Measurement, Trial

_GROUPS = ("model", "draft", "arm", "workload", "backend")
_SECTIONS = (*_GROUPS, "fault", "parallel", "context", "engine", "kv", "graphs", "gemm")
_VARIABLES = (*_GROUPS, *(key for key in EXPECTED if key.partition(".")[0] in _SECTIONS))


@dataclass(frozen=True)
class _Side:
    name: str
    config: Config
    loaded: Loaded
    tile_source: TileSource


def run(given: Mapping[str, Any]) -> None:
    variants = _variants(given)
    tile_sources = [TileSource(auto.settle(variant).gemm) for _, variant in variants]
    if len({auto.settle(variant).backend.is_external for _, variant in variants}) > 1:
        raise BadInput(
            "compare.values: the built-in runtime and a server cannot take turns on one GPU. "
            "Sweep them with `measure -m backend=builtin,vllm`."
        )
    sides: list[_Side] = []

    def prepare(backend: Backend, first: Config) -> Loaded:
        configs = [
            auto.settle(variant, first.device, backend.open_model(auto.settle(variant).model))
            for _, variant in variants
        ]
        names = [name for name, _ in variants]
        _check_they_differ(names, configs)
        for name, config, tile_source in zip(names, configs, tile_sources, strict=True):
            sides.append(_Side(name, config, backend.load(config), tile_source))
            if name != names[0] and (reason := backend.cannot_vary(configs[0], config)):
                raise BadInput(
                    f"compare.key: {names[0]} and {name} cannot be compared here, since {reason}. "
                    "Choose another key, or another backend."
                )
            if sides[-1].loaded.prompts_digest != sides[0].loaded.prompts_digest:
                raise BadInput(
                    f"compare.key: {names[0]} and {name} send different requests, so they cannot be matched. "
                    "Sweep them with `measure -m`."
                )
        return sides[0].loaded

    with open_job("compare", variants[0][1], prepare) as job:
        trials = [(side.name, _trial(job, side)) for side in sides]
        measured = job.measure_in_turns(trials, job.config.compare.repeats, "compare")
        runs = [succeeded(repeats, "The comparison") for repeats in measured]
        gates = [
            replace(gate, name=f"{side.name}: {gate.name}")
            for side, repeats in zip(sides, runs, strict=True)
            for gate in fixed_gates(side.config.gates, derive(*repeats))
        ]
        files = [run_folder.write(job.config.out / "junit.xml", junit_xml(gates, True))] if gates else []
        described = [
            _described(side, repeats, sides[0], runs[0]) for side, repeats in zip(sides, runs, strict=True)
        ]
        sections = {"gates": [asdict(gate) for gate in gates], "provisional": True, "sides": described}
        results.print(summary(job.save(derive(*runs[0]), sections, files)))
    if failed := [gate for gate in gates if not gate.passed]:
        raise GateFailed(f"{'; '.join(map(str, failed))}.")


def _variants(given: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each side's override as a user would type it, and the config that it composes to."""
    config = auto.settle(given)
    key, values = config.compare.key, config.compare.values
    if key is None or len(values) < 2:
        raise BadInput(
            "`compare` needs a variable and two or more values. "
            "For example: compare.key=gemm.backend compare.values=[native,auto]"
        )
    if key not in _VARIABLES:
        raise BadInput(
            f"compare.key: {key!r} cannot be compared.{suggestion(key, _VARIABLES)} "
            f"Name one of the groups {', '.join(_GROUPS)}, or a key under {', '.join(_SECTIONS)}."
        )
    if key in _GROUPS and not all(isinstance(value, str) for value in values):
        raise BadInput(f"compare.values: {key} is a group. List its options by name.")
    if config.gates.reference or config.gates.record:
        raise BadInput(
            "gates.reference and gates.record belong to one config. Use `measure`, or set them to null."
        )
    return [
        (
            f"{key}={as_typed(value)}",
            hydra_app.recompose(key, value, "compare.values") | {"out": given["out"]},
        )
        for value in given["compare"]["values"]
    ]


def _check_they_differ(names: Sequence[str], configs: Sequence[Config]) -> None:
    """The same value twice is allowed, since that measures the noise."""
    for name, config in zip(names, configs, strict=True):
        if name != names[0] and not config_difference(configs[0], config):
            masked = config.compare.key == "gemm.backend" and os.environ.get(auto.BACKEND_VARIABLE)
            mend = (
                f"Unset {auto.BACKEND_VARIABLE}"
                if masked
                else "Use other values, or remove what overrides them"
            )
            raise BadInput(f"compare.values: {names[0]} and {name} give the same config. {mend}.")


def _trial(job: Job, side: _Side) -> Trial:
    given = side.tile_source.usable(side.loaded.weights, job.environment)
    for note in side.loaded.notes:
        job.note(note)
    if side.config.fault != job.config.fault and side.config.fault != "none":
        job.note(f"{side.name} injects a deliberate defect.")
    if str(job.config.compare.key).startswith("gemm.") and not side.loaded.gemms:
        job.note("The model has no quantised layer, so all sides run alike. Use model.quantization=mxfp8.")
    return Trial(side.config, checked_tiles(job, side.config, given, side.loaded).tiles, side.loaded.index)


def _described(
    side: _Side, repeats: Sequence[Measurement], first: _Side, first_repeats: Sequence[Measurement]
) -> dict[str, Any]:
    changes = {} if side is first else metric_changes(first_repeats, repeats)
    return {
        "name": side.name,
        "config_difference": config_difference(first.config, side.config),
        "metrics": derive(*repeats),
        "change": {name: asdict(change) for name, change in changes.items()},
        "repeats": [derive(measurement) for measurement in repeats],
        **repeats[-1].insides(),
    }
