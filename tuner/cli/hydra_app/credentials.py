"""Keeping secrets out of a config, and out of what Hydra prints and saves. They go by the environment."""

import copy
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.types import RunMode
from omegaconf import OmegaConf

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.secrets import (
    WORDS_KEYS,
    concealed,
    concealed_value,
    holds_a_secret,
    keep_in,
    masked,
)
from servetune.tuner.base.text import as_typed, flatten, quoted
from servetune.tuner.base.urls import URL_KEYS, redacted
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.config.tree import OPEN_SECTIONS, Tree

_OURS = "SERVETUNE_"


@contextmanager
def forgetting_secrets() -> Iterator[None]:
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            if name.startswith(_OURS):
                del os.environ[name]


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    """A job's config. The URLs of its stores stay whole, since the config redacts those itself."""
    tree = Tree(copy.deepcopy(dict(values)))
    for key, value in flatten(values).items():
        if key not in URL_KEYS and (safe := _safe(key, value)) != value:
            tree.set(key, safe)
    return dict(tree.values)


def without_credentials(hydra: Hydra, name: str, overrides: list[str]) -> list[str]:
    """The overrides of a sweep, or of a config that is printed."""
    overrides = list(map(_safe_override, overrides))
    values: Any = OmegaConf.to_container(hydra.compose_config(name, overrides, RunMode.MULTIRUN))
    for key, value in (values.pop("hydra")["sweeper"].get("params") or {}).items():
        if _safe_override(f"{key}={value}") != f"{key}={value}":
            raise BadInput(
                f"hydra.sweeper.params: {key} holds a secret, which Hydra would save. "
                "Sweep over that key on the command line."
            )
    for key, value in flatten(values).items():
        if (safe := _safe(key, value)) != value:
            if key in map(key_of, overrides):  # it is swept, and Hydra saves the file's value beside that
                raise BadInput(f"{key}: the config file holds a secret for this swept key. Remove it there.")
            overrides.append(f"{key}={_as_override(safe)}")
    return overrides


def _safe_override(override: str) -> str:
    parsed = OverridesParser.create().parse_override(override)
    given: Iterable[Any] = [] if parsed.is_sweep_override() else [parsed.value()]
    if parsed.is_choice_sweep():
        given = parsed.sweep_iterator(transformer=Transformer.identity)
    values = list(map(_unquoted, given))
    safe = [_safe(key_of(override), value) for value in values]
    return override if safe == values else f"{override.partition('=')[0]}={','.join(map(_as_override, safe))}"


def _unquoted(value: Any) -> Any:
    return list(map(_unquoted, value)) if isinstance(value, list) else getattr(value, "text", value)


def _as_override(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    return quoted(value) if isinstance(value, str) else as_typed(value)


def _safe(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_safe(key, item) for item in value]
    if isinstance(value, dict):
        if any(_safe(f"{key}.{name}", item) != item for name, item in value.items()):
            raise BadInput(f"{key}: a secret cannot be given inside braces. Set its key by itself.")
        return value
    if key.startswith(OPEN_SECTIONS) and type(value) in (str, int):
        safe = concealed_value(key.rpartition(".")[2], str(value), os.environ)
        return value if safe == str(value) else safe
    if not isinstance(value, str):
        return value
    if key in URL_KEYS:
        if "${" in value or redacted(value) == value:
            return value
        return f"${{oc.env:{keep_in(os.environ, _OURS + key.upper().replace('.', '_'), value)}}}"
    if key in WORDS_KEYS or (key == "compare.values" and len(value.replace("=", " ").split()) > 1):
        safe = concealed(value, os.environ)
        if safe == value != masked(value, []) and "${" not in value and _has_an_open_quote(value):
            raise BadInput(f"{key}: one of its quotes is not closed. Write words as a shell splits them.")
        return safe
    if "://" in value and "${" not in value and key != "backend.model" and holds_a_secret(value):
        raise BadInput(
            f"{key}: {masked(value)!r} is not valid, since it holds credentials. Leave them out. "
            "A server's key goes in the variable SERVETUNE_API_KEY."
        )
    return value


def _has_an_open_quote(words: str) -> bool:
    try:
        shlex.split(words)
    except ValueError:
        return True
    return False
