"""From values that do not fit the config to one message that names the mend."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import flatten, suggestion
from servetune.tuner.base.urls import redacted
from servetune.tuner.config.schema import Config


def _expectations(section: type[BaseModel]) -> dict[str, Any]:
    return {
        field.alias or name: _expectations(field.annotation)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        else field.description or f"one of {', '.join(get_args(field.annotation))}"
        for name, field in section.model_fields.items()
    }


_START = "Start a config file with `defaults: [config, _self_]`."
EXPECTED: dict[str, str] = flatten(_expectations(Config))


def unknown_key(key: str) -> BadInput:
    if key in EXPECTED:
        return BadInput(f"{key} is missing from the config. {_START}")
    return BadInput(f"{key}: there is no such key.{suggestion(key, EXPECTED)} `--cfg job` lists the keys.")


def check_choice(key: str, value: object, choices: Collection[str], takes_auto: bool = False) -> None:
    if not (isinstance(value, str) and value in choices):
        raise _not_valid(key, value, f"one of {', '.join(choices)}", takes_auto)


def _not_valid(key: str, value: object, expected: str, takes_auto: bool) -> BadInput:
    shown = redacted(value) if isinstance(value, str) else value
    return BadInput(f"{key}: {shown!r} is not valid. Use {'auto, or ' if takes_auto else ''}{expected}.")


def validate(values: Mapping[str, Any], automatic: Iterable[str] = ()) -> Config:
    """`automatic` names the keys that also take `auto`, for the message's sake."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    path = [str(part) for part in problem["loc"]]
    key = next((key for key in (".".join(path[:2]), path[0]) if key in EXPECTED), None)
    if problem["type"] == "extra_forbidden":
        raise unknown_key(next(iter(flatten({".".join(path): problem["input"]})), ".".join(path)))
    if problem["type"] == "missing" and key not in flatten(values):
        raise BadInput(f"{'.'.join(path)} is missing. {_START}")
    if key is None:
        raise BadInput(
            f"{path[0]} is a section: set the keys in it, which `--cfg job` lists. "
            f"It was given {redacted(ascii(problem['input']))}."
        )
    raise _not_valid(key, flatten(values).get(key, problem["input"]), EXPECTED[key], key in automatic)
