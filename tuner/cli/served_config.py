"""The part of a config that a server uses. A best.yaml also names a workload's files, which may be gone."""

import copy
from collections.abc import Sequence
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.base.text import flatten
from servetune.tuner.config.given import default_values
from servetune.tuner.config.schema import UNMEASURED
from servetune.tuner.config.tree import OPEN_SECTIONS, Tree

_OUR_BACKENDS = ("auto", "builtin", "servetune")
_OF_MEASURING = ("backend", "workload", "goodput", "capacity", "cost", "probes", "gates", "search")
_UNUSED = {*_OF_MEASURING, *UNMEASURED} - {"serve"}
_CHOOSES_THE_BACKEND = ("backend", "backend.name")


def for_a_server(values: dict[str, Any], typed_keys: Sequence[str]) -> dict[str, Any]:
    """With the unused keys at their defaults. A typed one is refused, and those of a file are named."""
    given, defaults = Tree(values), default_values()
    name = given.get("backend.name")
    if name not in _OUR_BACKENDS or (name == "auto" and given.get("backend.url")):
        raise BadInput(
            "backend: `serve` runs servetune's own runtime, and this config is for another server. Add "
            "backend=builtin to serve it all the same, or use `servetune export` for its engine."
        )
    for key in typed_keys:
        if key.partition(".")[0] in (*_UNUSED, "out") and key not in _CHOOSES_THE_BACKEND:
            raise BadInput(f"{key} has no effect on a server. Leave it out.")
    if given.get("seed") != defaults["seed"] and not given.get("model.random_weights"):
        say("seed has no effect on a server with real weights. Each request may give its own.", "yellow")

    of_files = flatten({section: values[section] for section in values if section in _UNUSED})
    # A saved config holds what each `auto` became, which only for the workload says much.
    changed = [
        key
        for key, value in of_files.items()
        if value != defaults.get(key) and (defaults.get(key) != "auto" or key.startswith("workload."))
    ]
    if sections := list(dict.fromkeys(key.partition(".")[0] for key in changed)):
        say(f"A server does not use these sections of the config: {', '.join(sections)}.", "yellow")
    served = Tree({section: copy.deepcopy(values[section]) for section in values if section not in _UNUSED})
    emptied: dict[str, Any] = {section.rstrip("."): {} for section in OPEN_SECTIONS}
    for key, value in (defaults | emptied).items():
        if key.partition(".")[0] in _UNUSED:
            served.set(key, copy.deepcopy(value))
    served.fill("kv.prefix_cache", True)
    return served.values
