"""From values that do not fit the config, or a stored format, to one message that names the mend."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import redacted
from servetune.tuner.config.schema import Config, flatten


def _expectations(section: type[BaseModel]) -> dict[str, Any]:
    return {
        field.alias or name: _expectations(field.annotation)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        else field.description or f"one of {', '.join(get_args(field.annotation))}"
        for name, field in section.model_fields.items()
    }


_START = "Start a config file with `defaults: [config, _self_]`."
EXPECTED: dict[str, str] = flatten(_expectations(Config))


def first_problem(error: ValidationError) -> str:
    """Where a stored file departs from its format, and how."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}"


def suggestion(typed: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(typed, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def unknown_key(key: str) -> BadInput:
    if key in EXPECTED:
        return BadInput(f"{key} is missing from the config. {_START}")
    return BadInput(f"{key}: there is no such key.{suggestion(key, EXPECTED)} `--cfg job` lists the keys.")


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
    value = flatten(values).get(key, problem["input"])
    value = redacted(value) if isinstance(value, str) else value
    raise BadInput(f"{key}: {value!r} is not valid. Use {'auto, or ' * (key in automatic)}{EXPECTED[key]}.")
