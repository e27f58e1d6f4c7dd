"""backend.args and backend.env: the engine's own flags and variables, whose names servetune does not know."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import flatten
from servetune.tuner.config.tree import Tree
from servetune.vllm_plugin.names import GEMM_VARIABLE, is_on

_FLAG = re.compile(r"[A-Za-z][\w-]*")
_SET_BY_SERVETUNE = {
    **dict.fromkeys(("host", "port", "uds"), "servetune chooses where a server listens"),
    **dict.fromkeys(("config", "extra_llm_api_options"), "list that file's settings here instead"),
    **dict.fromkeys(("model", "model-path"), "use model.path"),
}


def _flags(given: Any) -> Any:
    """A null leaves a flag to the engine. Dotted names and JSON text become mappings, so that they merge."""
    if not isinstance(given, Mapping):
        return {} if given is None else given
    tree = Tree({})
    decoded = {str(name): _as_mapping(value) for name, value in given.items()}
    for key, value in sorted(flatten(decoded).items()):
        if value is not None:
            tree.set(key, list(value) if isinstance(value, tuple) else value)
    spellings: dict[str, str] = {}
    for name in tree.values:
        if not _FLAG.fullmatch(name):
            raise BadInput(
                f"backend.args: {name!r} is not a flag's name. Write it without its leading dashes."
            )
        if name in _SET_BY_SERVETUNE:
            raise BadInput(f"backend.args.{name} cannot be set: {_SET_BY_SERVETUNE[name]}.")
        if (other := spellings.setdefault(name.replace("_", "-"), name)) != name:
            raise BadInput(f"backend.args has both {other} and {name}. Keep one.")
    return json.loads(json.dumps(tree.values))


def _as_mapping(value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            return json.loads(value)
    return value


def _variables(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return {} if given is None else given
    for name, value in given.items():
        if not (str(name).isidentifier() and str(name).isascii()):
            raise BadInput(f"backend.env: {name!r} is not a variable's name. Use letters, digits and _.")
        if isinstance(value, Mapping | list | tuple):
            raise BadInput(f"backend.env.{name} takes text or a number. Put its value in quotes.")
    try:
        is_on(given.get(GEMM_VARIABLE))
    except ValueError as error:
        raise BadInput(f"backend.env.{error}") from None
    return {name: value for name, value in sorted(given.items()) if value is not None}


EngineFlags = Annotated[
    dict[str, Any], BeforeValidator(_flags), Field(description="a mapping such as {max-num-seqs: 128}")
]
EngineVariables = Annotated[
    dict[str, bool | int | float | str],
    BeforeValidator(_variables),
    Field(description="a mapping such as {VLLM_USE_DEEP_GEMM: 0}"),
]
