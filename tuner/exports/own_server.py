"""`servetune serve`. It takes our config as it is, without the keys that only measuring uses."""

import sys
from typing import Any, get_args

from packaging.version import Version

from servetune import __version__
from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import as_typed, flatten, literal, quoted
from servetune.tuner.config.tree import Tree
from servetune.tuner.exports.deployment import HOST, Deployment, Export, Exporter, Program

START = (sys.executable, "-P", "-m", "servetune", "serve")  # of this installation, on the PATH or not
_SECTIONS = {"model", "draft", "arm", "parallel", "context", "engine", "kv", "graphs", "gemm", "serve"}
_ONLY_FOR_TIMING = {"random_weights", "layers"}


def _export(deployment: Deployment, version: Version) -> Export:
    config = deployment.config
    if config.model.quantization not in get_args(Quantization):
        raise BadInput(
            f"model.path: servetune's runtime cannot serve {config.model.quantization} weights. "
            "Name another checkpoint, or another engine."
        )
    arguments = ("--config-dir", "{folder}", "--config-name", "{name}")
    # One process starts every role and rank.
    program = Program("aggregated", _settings(deployment), ("servetune", "serve"), arguments)
    stock = "backend.base=stock: the engine's own limits were measured, and this server has its defaults."
    return Export([program], [stock] if config.backend.base == "stock" else [])


def _settings(deployment: Deployment) -> dict[str, Any]:
    config = deployment.config
    values = config.model_dump(mode="json", include=_SECTIONS, exclude={"model": _ONLY_FOR_TIMING})
    values["model"]["dtype"] = deployment.dtype or "auto"
    if config.kv.dtype == config.model.dtype:
        values["kv"]["dtype"] = "auto"
    if deployment.head:
        values["draft"]["path"] = deployment.head.path
    if config.arm.name == "aggregated":
        del values["context"]
    values["gemm"]["tiles"] = deployment.tiles_file or values["gemm"]["tiles"]
    settings = Tree({"defaults": ["base", "_self_", "groups"], "format": config.format})
    for key, value in flatten(values).items():
        settings.set(key, literal(value) if isinstance(value, str) else value)
    return dict(settings.values)


def start_overrides(deployment: Deployment) -> list[str]:
    """What a server that is measured shares with its job, and a deployed one does not."""
    config = deployment.config
    values = {key: config.value_of(key) for key in ("device", "seed", "model.random_weights", "model.layers")}
    values |= {"home": quoted(literal(str(config.home))), "serve.host": HOST, "serve.port": deployment.port}
    return [f"{key}={as_typed(value)}" for key, value in values.items()]


SERVETUNE = Exporter(
    *("servetune", "servetune", "servetune", Version("0.1.0"), Version(__version__), _export, ()),
    is_ours=True,
)
