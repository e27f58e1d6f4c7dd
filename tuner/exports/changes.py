"""What to add to an engine's command line, to go from one config to another."""

import shlex
from collections.abc import Mapping
from typing import Any

from servetune.tuner.exports.deployment import Exporter, Program
from servetune.tuner.exports.own_settings import words_of
from servetune.tuner.trials.findings import EngineChanges


def changes_between(before: Program, after: Program, exporter: Exporter) -> EngineChanges:
    old, new = ({**(program.settings or {}), **program.flags} for program in (before, after))
    changed = {name: value for name, value in new.items() if old.get(name) != value}
    in_its_file = {} if exporter.takes_json_flags else _only_for_its_file(changed, after)
    switched_off = [
        name for name, value in changed.items() if value is False and not exporter.switch_off(name)
    ]
    return EngineChanges(
        flags=shlex.join(words_of({k: v for k, v in changed.items() if k not in in_its_file}, exporter)),
        variables={k: v for k, v in after.environment.items() if before.environment.get(k) != v},
        settings=in_its_file,
        removed=[
            *(f"--{name}" for name in old if name not in new or name in switched_off),
            *(name for name in before.environment if name not in after.environment),
        ],
    )


def _only_for_its_file(changed: Mapping[str, Any], program: Program) -> dict[str, Any]:
    return {name: value for name, value in changed.items() if name not in program.flags}
