"""The environment variables that change how an engine runs, and so belong to what was measured."""

import os
from collections.abc import Mapping

from servetune.tuner.base.secrets import holds_a_secret, is_secret_name
from servetune.tuner.base.urls import MASK
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import Exporter
from servetune.tuner.exports.engines import EXPORTERS

_OF_THEIR_LIBRARIES = ("NCCL_", "PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "FLASHINFER_", "CUBLAS_", "UCX_")


def server_variables(*configs: Config) -> dict[str, str] | None:
    """Those that the servers of these configs inherit, with secrets masked. None if none is started."""
    started = [
        EXPORTERS[c.backend.name] for c in configs if c.backend.name in EXPORTERS and not c.backend.url
    ]
    inherited = {name: value for exporter in started for name, value in read_by(exporter, os.environ).items()}
    shown = {
        name: MASK if is_secret_name(name) or holds_a_secret(value) else value
        for name, value in sorted(inherited.items())
    }
    return shown if started else None


def read_by(exporter: Exporter, variables: Mapping[str, str]) -> dict[str, str]:
    prefixes = (*exporter.variable_prefixes, *_OF_THEIR_LIBRARIES)
    return {
        name: value for name, value in variables.items() if name.startswith(prefixes) and name.isidentifier()
    }
