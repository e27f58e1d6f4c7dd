"""The knobs of search.space. One on the key of a built-in knob gives that knob its values."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import as_typed, suggestion
from servetune.tuner.config.given import OF_OUR_SCHEDULER, GivenConfig
from servetune.tuner.config.precision import has_an_accuracy_gate
from servetune.tuner.config.schema import Config
from servetune.tuner.config.space import MOST_SETUPS, Leaf, leaves_of, setup_kind
from servetune.tuner.config.tree import ENGINE_SECTIONS
from servetune.tuner.config.validation import EXPECTED
from servetune.tuner.search.serving.knobs import Knob

_ON_ANY_BACKEND = (
    "model.dtype",
    "model.quantization",
    *("draft.name", "draft.length", "draft.schedule", "draft.min_match", "draft.max_match"),
    "engine.",
    "graphs.",
    "parallel.",
    "kv.",
)
_ON_OUR_RUNTIME = ("draft.kv", "arm.name", "context.", "gemm.backend", "gemm.activations")
_RANKS_FLAG = re.compile(r"backend\.args\.((tensor|pipeline|data)-parallel|tp|pp|dp)(-size)?")
_NEEDS_NO_RELOAD = ("engine.", "graphs.", "draft.")


def check_space(given: GivenConfig) -> None:
    search = given.provisional.search
    leaves = list(leaves_of(search.space))
    if search.only_space and not leaves:
        raise BadInput("search.only_space needs search.space. Add a key to that, or use false.")
    for leaf in leaves:
        if reason := _why_not_varied(leaf.key, given):
            raise BadInput(f"search.space.{leaf.key}: {reason}")
        for value in (leaf.values[0], leaf.values[-1]) if leaf.is_a_range else leaf.values:
            try:
                given.changed({**_out_of_its_way(leaf.key, value, leaves), leaf.key: value})
            except BadInput as refusal:
                raise BadInput(f"search.space.{leaf.key} holds {as_typed(value)}. {refusal}") from None
    _check_setups(leaves, given.provisional)


def _out_of_its_way(key: str, value: Any, leaves: Sequence[Leaf]) -> dict[str, Any]:
    """A value may need the search to change another key too."""
    section, _, name = key.partition(".")
    searched = {leaf.key for leaf in leaves}
    if key == "draft.name" and value != "eagle3":
        return {f"draft.{each}": None for each in ("path", "revision", "layer_ids", "schedule")}
    if section == "draft" and "draft.name" in searched and name != "name":
        return {"draft.name": "ngram", "draft.path": None, "draft.revision": None, "draft.layer_ids": None}
    if name == "ep" and section in ("parallel", "context"):
        return {f"{section}.tp": value}
    return {f"{section}.ep": 1} if name == "tp" and section in ("parallel", "context") else {}


def _check_setups(leaves: Sequence[Leaf], config: Config) -> None:
    setups = [leaf for leaf in leaves if setup_kind(leaf.key, leaf.values)]
    if (count := math.prod(len(leaf.values) for leaf in setups)) > MOST_SETUPS:
        raise BadInput(
            f"search.space: its precisions and layouts make {count:,} combinations, each of which loads the "
            f"model, and {MOST_SETUPS} are the most. List fewer."
        )
    precisions = [leaf.key for leaf in setups if setup_kind(leaf.key, leaf.values) == "precision"]
    if precisions and not has_an_accuracy_gate(config):
        raise BadInput(
            f"search.space.{precisions[0]} changes the model's answers, so the search needs an accuracy "
            "gate. Set probes.eval with gates.min_eval_accuracy, or gates.min_logit_agreement=0.95."
        )


def _why_not_varied(key: str, given: GivenConfig) -> str | None:
    config, can = given.provisional, given.capabilities
    is_the_engines = key.startswith(ENGINE_SECTIONS)
    if not (is_the_engines or key in EXPECTED):
        return f"there is no such key.{suggestion(key, EXPECTED)} An engine's flag goes under backend.args."
    if key == "workload.concurrency":
        is_a_front = config.search.objective == "pareto"
        return None if is_a_front else "only a front spans several loads. Add search.objective=pareto."
    if not can.serves_the_config:
        return "the server at backend.url keeps its settings. Let servetune start it."
    on_our_runtime = can.runs_our_runtime or given.shortlisted_on
    if is_the_engines and _RANKS_FLAG.fullmatch(key.replace("_", "-")):
        return "servetune would not count those GPUs. Search parallel.tp, .ep or .attention_dp."
    if is_the_engines:
        return (
            "our runtime has no such setting. Use an engine, with search.where=engine."
            if on_our_runtime
            else None
        )
    if not key.startswith((*_ON_ANY_BACKEND, *_ON_OUR_RUNTIME)):
        return "that is no serving setting, so its trials could not be compared. Sweep over it with -m."
    if not can.can_vary(key) or (key.startswith(_ON_OUR_RUNTIME) and not can.takes_our_config):
        return f"backend={config.backend.name} cannot vary it. Use the engine's own flag, under backend.args."
    if config.backend.base == "stock" and key.startswith(OF_OUR_SCHEDULER):
        return "it has no effect with backend.base=stock. Use the engine's own flag, under backend.args."
    is_searched = any(leaf.key == "draft.name" for leaf in leaves_of(config.search.space))
    if key.startswith("draft.") and config.draft.name == "none" and not is_searched:
        return "the config has no draft. Add draft=ngram, or name a head in draft.path."
    if key.startswith(("draft.name", "draft.schedule")) and config.gates.reference:
        return "gates.reference speaks for its own draft only. Leave out either."
    return None


def with_given_space(
    knobs: Sequence[Knob], config: Config, settled: Callable[[str, Any], Config]
) -> list[Knob]:
    """The user's come first. `settled` gives the config with a key at a choice, which may be auto."""
    built_in = {_spelling(knob.in_study(config).key): knob for knob in knobs}
    given = []
    for leaf in leaves_of(config.search.space):
        values = [
            settled(leaf.key, value).value_of(leaf.key) if value == "auto" and leaf.key in EXPECTED else value
            for value in leaf.values
        ]
        knob = built_in.pop(_spelling(leaf.key), None) or _knob_of(leaf)
        given.append(
            replace(knob, key=leaf.key, values=_always(values), is_given=True, is_a_range=leaf.is_a_range)
        )
    others = [
        replace(knob, values=_always(())) if config.search.only_space else knob for knob in built_in.values()
    ]
    return [*given, *others]


def _knob_of(leaf: Leaf) -> Knob:
    title = leaf.key.split(".", 2)[2] if leaf.key.startswith(ENGINE_SECTIONS) else leaf.key
    label = title.replace("{", "{{").replace("}", "}}") + " {}"
    return Knob(
        leaf.key,
        leaf.key,
        _always(()),
        "graphs" if leaf.key.startswith(_NEEDS_NO_RELOAD) else "reload",
        title,
        label,
    )


def _always(values: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    return lambda *_: values


def _spelling(key: str) -> str:
    return key.replace("_", "-") if key.startswith("backend.args.") else key
