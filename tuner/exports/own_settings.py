"""The user's own settings for an engine, on top of our config in its terms or of its stock defaults."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from servetune.tuner.base.secrets import stand_ins
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import Export, Exporter, Program
from servetune.vllm_plugin.names import TILES_VARIABLE

_CAVEATS_ON_THE_MODEL = ("model.", "draft.", "draft:", "MiniMax-M3")
_UNMEASURED_CACHE = (
    "{} turns on the engine's prefix cache, though kv.prefix_cache is off. "
    "To measure what the cache gains, set kv.prefix_cache=true."
)


def with_own_settings(export: Export, exporter: Exporter, config: Config) -> Export:
    backend, programs, caveats = config.backend, export.programs, export.caveats
    if backend.base == "stock" and not exporter.is_ours:
        programs = [replace(p, settings=_stock(p.settings or {}, exporter.stock_settings)) for p in programs]
        caveats = [caveat for caveat in caveats if caveat.startswith(_CAVEATS_ON_THE_MODEL)]
    if backend.name == exporter.name:
        programs = [
            _with_flags(program, exporter, config) if program.settings else program for program in programs
        ]
        flag, turns_it_on = backend.own_prefix_cache or (None, False)
        if turns_it_on and not config.kv.prefix_cache:
            caveats = [*caveats, _UNMEASURED_CACHE.format(flag)]
    return Export(programs, caveats)


def _stock(settings: Mapping[str, Any], kept: Mapping[str, Any]) -> dict[str, Any]:
    """`kept` has the value of each key that says no more than the engine's default."""
    return {
        key: _stock(value, kept[key]) if isinstance(kept[key], Mapping) else value
        for key, value in settings.items()
        if key in kept and value != kept[key]
    }


def _with_flags(program: Program, exporter: Exporter, config: Config) -> Program:
    """A flag takes the place of the same setting in the file. Two mappings are merged."""
    settings, flags = dict(program.settings or {}), {}
    for name, value in config.backend.args.items():
        ours = next((key for key in settings if _positive(key) == _positive(name)), None)
        flags[name] = _merged(settings.pop(ours), value) if ours else value
        if isinstance(value, Mapping) and not exporter.takes_json_flags:
            settings[name] = flags.pop(name)
    arguments = (*program.arguments, *shlex.split(config.backend.flags or ""), *words_of(flags, exporter))
    environment = program.environment | variables_of(config)
    if config.backend.uses_our_gemm and isinstance(config.gemm.tiles, Path):
        environment.setdefault(TILES_VARIABLE, str(config.gemm.tiles))
    secrets = tuple(dict.fromkeys(stand_ins(" ".join([*arguments, *environment.values()]))))
    return replace(
        program, settings=settings, flags=flags, arguments=arguments, environment=environment, secrets=secrets
    )


def _positive(name: str) -> str:
    return name.replace("_", "-").removeprefix("no-")


def _merged(ours: Any, theirs: Any) -> Any:
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return theirs
    return {**ours, **{key: _merged(ours.get(key), value) for key, value in theirs.items()}}


def words_of(flags: Mapping[str, Any], exporter: Exporter) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is False:
            words += exporter.switch_off(name)
        elif value is True:
            words.append(f"--{name}")
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]
    return words


def variables_of(config: Config) -> dict[str, str]:
    variables = config.backend.env.items()
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in variables}
