"""best.yaml: a whole config that servetune runs again, from wherever its folder is."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from servetune.tuner.config import Config, GraphsConfig

TILES_FILE = "tiles.json"

_HEADER = """\
# Run this with: servetune measure --config-dir THIS_FOLDER --config-name best
# `groups` comes last so that a group named on the command line, such as workload=synthetic, wins.
defaults: [base, _self_, groups]

"""
_NOT_SAVED = ("home", "out", "ui", "bench")


def best_yaml(config: Config, given: Mapping[str, Any], graphs: GraphsConfig, with_tiles: bool) -> str:
    """Every value is written out, so that a later change of a default cannot change this config."""
    values = {key: value for key, value in config.plain().items() if key not in _NOT_SAVED}
    values["graphs"] = graphs.model_dump(mode="json")
    values["gemm"]["tiles"] = TILES_FILE if with_tiles else None
    # These follow the machine and the checkpoint, unless the user fixed them.
    values["device"] = given["device"]
    values["model"] |= {key: given["model"][key] for key in ("dtype", "quantization")}
    for section in ("model", "workload"):
        values[section]["path"] = values[section]["path"] and literal(values[section]["path"])
    return _HEADER + yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def literal(text: str) -> str:
    """Escapes what OmegaConf would read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


class _Dumper(yaml.SafeDumper):
    """Sections as blocks, and lists on one line."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)
