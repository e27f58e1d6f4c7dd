"""`servetune compare`: configs that differ in one variable, measured in turns on identical requests."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.comparison import config_difference, metric_changes
from servetune.tuner.analysis.eval_size import small_eval_warnings
from servetune.tuner.analysis.gates import fixed_gates, junit_xml
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.backends.base import Backend
from servetune.tuner.backends.table import BACKENDS
from servetune.tuner.base.console import progress_bar
from servetune.tuner.base.files import write
from servetune.tuner.base.secrets import is_secret_name
from servetune.tuner.base.text import as_typed, suggestion
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE
from servetune.tuner.config.tree import ENGINE_SECTIONS
from servetune.tuner.config.validation import EXPECTED
from servetune.tuner.exports.variables import server_variables
from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job, no_gates
from servetune.tuner.jobs.run_labels import serving_label, shared_params
from servetune.tuner.jobs.saved_config import save_config
from servetune.tuner.jobs.settling import settled_on
from servetune.tuner.jobs.start import JobPlan, open_job
from servetune.tuner.jobs.tile_check import checked_tiles
from servetune.tuner.trials.failure import GateFailed, succeeded
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.serving import ComparedSide, CompareResult
from servetune.tuner.trials.trial import Loaded, Trial

_GROUPS = ("model", "draft", "arm", "workload", "backend")
_SECTIONS = (*_GROUPS, "fault", "parallel", "context", "engine", "kv", "graphs", "gemm")
_VARIABLES = (*_GROUPS, *(key for key in EXPECTED if key.partition(".")[0] in _SECTIONS))


@dataclass(frozen=True)
class _Side:
    name: str
    given: GivenConfig
    config: Config
    loaded: Loaded
    tile_source: TileSource


def run(invocation: Invocation) -> None:
    variants = _variants(invocation)
    tile_sources = [TileSource(variant.provisional) for _, variant in variants]
    if len({BACKENDS[variant.provisional.backend.name].open for _, variant in variants}) > 1:
        raise BadInput(
            "compare.values: the built-in runtime and a server cannot take turns on one GPU. "
            "Sweep them with `measure -m backend=builtin,vllm`."
        )
    sides: list[_Side] = []

    def prepare(backend: Backend, _: Config) -> Loaded:
        configs = [settled_on(backend, variant) for _, variant in variants]
        names = [name for name, _ in variants]
        _check_they_differ(names, configs)
        for (name, given), config, tile_source in zip(variants, configs, tile_sources, strict=True):
            sides.append(_Side(name, given, config, backend.load_once(config), tile_source))
            reason = None if name == names[0] else backend.cannot_vary(configs[0], config)
            if reason:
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

    def run_name(config: Config) -> str:
        return f"compare {config.compare.key}: {serving_label(*(side.config for side in sides))}"

    with open_job(replace(invocation, given=variants[0][1]), JobPlan("compare", run_name), prepare) as job:
        job.relabel(server_variables=server_variables(*(side.config for side in sides)))
        job.tracked.log(params=shared_params([side.config for side in sides]))
        trials = [(side.name, _trial(job, side)) for side in sides]
        measured = job.measure_in_turns(trials, job.config.compare.repeats, "compare")
        runs = [succeeded(repeats, "The comparison") for repeats in measured]
        if job.backend.capabilities.measures_memory and _hold_memory_apart(sides):
            runs = [_with_own_memory(job, *side, repeats) for side, repeats in zip(trials, runs, strict=True)]
        gates = []
        for side, repeats in zip(sides, runs, strict=True):
            own = fixed_gates(side.config.gates, derive(*repeats))
            job.note(*small_eval_warnings(own, len(repeats[0].answers), side.config.gates.tolerance))
            gates += [replace(gate, name=f"{side.name}: {gate.name}") for gate in own]
        files = [write(job.config.out / "junit.xml", junit_xml(gates, True))] if gates else []
        described = []
        for number, (side, repeats) in enumerate(zip(sides, runs, strict=True)):
            files.append(save_config(job.config.out, f"side-{number}", side.config, side.given))
            described.append(_described(side, repeats, sides[0], runs[0], files[-1].stem))
        metrics = derive(*runs[0])
        job.conclude(
            CompareResult(**job.header(), gates=gates, metrics=metrics, provisional=True, sides=described),
            files,
            saves_config=False,
        )
    if failed := [gate for gate in gates if not gate.passed]:
        raise GateFailed(f"{'; '.join(map(str, failed))}.")


def _variants(invocation: Invocation) -> list[tuple[str, GivenConfig]]:
    """Each side's override as a user would type it, and the config that it composes to."""
    config = invocation.given.provisional
    key, values = config.compare.key, config.compare.values
    if key is None or len(values) < 2:
        raise BadInput(
            "`compare` needs a variable and two or more values. "
            "For example: compare.key=gemm.backend compare.values=[native,auto]"
        )
    if key not in _VARIABLES and not key.startswith(ENGINE_SECTIONS):
        raise BadInput(
            f"compare.key: {key!r} cannot be compared.{suggestion(key, _VARIABLES)} "
            f"Name one of the groups {', '.join(_GROUPS)}, or a key under {', '.join(_SECTIONS)}."
        )
    if key.startswith(ENGINE_SECTIONS) and is_secret_name(key.rpartition(".")[2]):
        raise BadInput(f"compare.key: {key} is a secret, whose values the results would show. Name another.")
    if key in _GROUPS and not all(isinstance(value, str) for value in values):
        raise BadInput(f"compare.values: {key} is a group. List its options by name.")
    if config.gates.reference or config.gates.record:
        raise BadInput(
            "gates.reference and gates.record belong to one config. Use `measure`, or set them to null."
        )
    return [
        (f"{key}={as_typed(value)}", invocation.recompose(key, value, "compare.values"))
        for value in invocation.given.as_given("compare.values")
    ]


def _check_they_differ(names: Sequence[str], configs: Sequence[Config]) -> None:
    """The same value twice is allowed, since that measures the noise."""
    for name, config in zip(names, configs, strict=True):
        if name != names[0] and not config_difference(configs[0], config):
            masked = config.compare.key == "gemm.backend" and os.environ.get(BACKEND_VARIABLE)
            mend = (
                f"Unset {BACKEND_VARIABLE}" if masked else "Use other values, or remove what overrides them"
            )
            raise BadInput(f"compare.values: {names[0]} and {name} give the same config. {mend}.")


def _trial(job: Job[Any], side: _Side) -> Trial:
    given = side.tile_source.usable(side.loaded.weights, job.environment)
    job.note(*side.loaded.notes)
    if side.config.fault != job.config.fault and side.config.fault != "none":
        job.note(f"{side.name} injects a deliberate defect.")
    if str(job.config.compare.key).startswith("gemm.") and side.config.model.quantization == "none":
        job.warn(
            "no_effect",
            "The model has no quantised layer, so all sides run alike. Use model.quantization=mxfp8.",
        )
    return Trial(side.config, checked_tiles(job, side.config, given, side.loaded).tiles)


def _hold_memory_apart(sides: Sequence[_Side]) -> bool:
    """Whether a side keeps weights or a context role loaded that another side has no use for."""
    held = {(s.config.model, s.config.draft.name, s.config.draft.path, s.config.parallel) for s in sides}
    return len(held) > 1 or any(side.config.arm.name == "disaggregated" for side in sides)


def _with_own_memory(
    job: Job[Any], name: str, trial: Trial, repeats: Sequence[Measurement]
) -> list[Measurement]:
    """The sides took turns with all of them loaded, so this one runs once more by itself."""
    job.backend.unload()
    with progress_bar(f"Memory of {name} alone") as progress:
        alone = succeeded(
            job.run_trial(f"memory: {name}", "memory", trial, progress, gates_of=no_gates),
            f"The run of {name} alone",
        )
    own = {"memory_gb": alone.figures["memory_gb"]}
    return [replace(run, figures=run.figures | own) for run in repeats]


def _described(
    side: _Side,
    repeats: Sequence[Measurement],
    first: _Side,
    first_repeats: Sequence[Measurement],
    config_file: str,
) -> ComparedSide:
    changes = {} if side is first else metric_changes(first_repeats, repeats)
    return ComparedSide(
        name=side.name,
        config_difference=config_difference(first.config, side.config),
        metrics=derive(*repeats),
        change=changes,
        repeats=[derive(measurement) for measurement in repeats],
        steps=repeats[-1].steps,
        gemm=repeats[-1].gemm,
        kv=repeats[-1].kv,
        config_file=config_file,
    )
