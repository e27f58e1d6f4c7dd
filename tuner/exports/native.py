"""best.yaml: a whole config that servetune runs again, from wherever its folder is."""

from collections.abc import Collection

import yaml

from servetune.tuner.base.text import flatten, literal
from servetune.tuner.config.given import OF_OUR_SCHEDULER, GivenConfig
from servetune.tuner.config.schema import UNMEASURED, Config
from servetune.tuner.config.sections.limits import SPEED_GATES
from servetune.tuner.config.tree import Tree

_HEADER = """\
# Run this with: servetune measure --config-dir THIS_FOLDER --config-name {name}
# `groups` comes last so that a group named on the command line, such as workload=synthetic, wins.
defaults: [base, _self_, groups]

"""
_NOT_SAVED = ("home", "out", "fault", *UNMEASURED)
# These follow the machine, the checkpoint or other keys, unless the user or the search fixed them.
_SAVED_AS_GIVEN = (
    *("model.dtype", "model.quantization", "draft.name", "kv.dtype", "engine.prefill_graphs"),
    *("workload.replay", "workload.warm_up", "context.tp", "context.ep", "context.attention_dp"),
    *("model.revision", "draft.revision"),
    *("device", "backend.name", "search.paddings", "search.where", "search.live"),
    *("search.objective", "search.max_batches", "search.prefill_chunks", "search.concurrencies"),
    *("capacity.max_requests", "capacity.trial_requests"),
)
# Nobody has chosen against these, so `serve` or a later override may turn them on.
_AUTO_WHILE_OFF = ("kv.prefix_cache", "workload.hash_ids")


def best_yaml(
    config: Config,
    given: GivenConfig,
    tiles_file: str | None,
    name: str = "best",
    caveat: str | None = None,
    tuned_keys: Collection[str] = (),
) -> str:
    """Every value is written out, so that a later change of a default cannot change this config."""
    values = {key: value for key, value in config.plain().items() if key not in _NOT_SAVED}
    if tiles_file or not config.backend.uses_our_gemm:
        values["gemm"]["tiles"] = tiles_file or (None if config.gemm.tiles is None else "shipped")
    values["gates"]["record"] = None
    if not config.gates.reference:
        values["gates"] |= dict.fromkeys(SPEED_GATES)
    values["search"] |= {"study": None, "storage": None}
    is_stock = config.backend.base == "stock"
    unused = [key for key in flatten(values) if is_stock and key.startswith(OF_OUR_SCHEDULER)]
    undecided = [key for key in _AUTO_WHILE_OFF if given.as_given(key) == "auto" and not config.value_of(key)]
    for key in {*_SAVED_AS_GIVEN, *unused, *undecided} - set(tuned_keys):
        Tree(values).set(key, given.as_given(key))
    faulty = config.fault != "none" and f"Tuned under fault={config.fault}, which is left out here."
    header = "".join(f"# {line}\n" for line in (caveat, faulty) if line) + _HEADER.format(name=name)
    return header + yaml.dump(values, Dumper=_ForHydra, sort_keys=False, allow_unicode=True)


class ListsInline(yaml.SafeDumper):
    """Sections as blocks, and lists on one line."""


class _ForHydra(ListsInline):
    """Text is kept from being interpolated."""


ListsInline.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)
_ForHydra.add_representer(str, lambda dumper, text: dumper.represent_str(literal(text)))
