"""A server that lives for one trial, started from the export of that trial's config."""

import os
import shlex
import shutil
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import count, pairwise
from pathlib import Path

from packaging.version import Version

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.secrets import WORDS_KEYS, revealed, stand_ins
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import HOST, Deployment
from servetune.tuner.exports.engines import (
    EXPORTERS,
    arguments_of,
    checked_version,
    export_for,
    file_name,
    write_settings,
)
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.keeper import Keeper
from servetune.tuner.processes.worker import Worker

_LOG_TAIL_BYTES = 1 << 16


def version_to_start(config: Config) -> Version:
    """The named release, or else the one that is installed beside servetune, or else the newest known."""
    backend = config.backend
    exporter = EXPORTERS[backend.name]
    installed = () if backend.command else metadata.distributions(name=exporter.package)
    named = backend.version or next((found.version for found in installed), None)
    return checked_version(exporter, named, "backend.version")


def check_startable(config: Config) -> None:
    if config.backend.url:
        return
    exporter = EXPORTERS[config.backend.name]
    if config.arm.name != "aggregated":
        raise BadInput(
            "arm: servetune starts one server, and no disaggregated roles. Start those with an export's "
            "launch.sh, and name their router in backend.url."
        )
    if config.model.random_weights and not exporter.random_weights:
        raise BadInput(f"model.random_weights is not supported on {exporter.title}. Use a checkpoint.")
    (program,) = export_for(exporter, Deployment(config, None, "none"), version_to_start(config)).programs
    for key in WORDS_KEYS:
        if unset := [name for name in stand_ins(config.value_of(key) or "") if name not in os.environ]:
            raise BadInput(f"{key} needs a secret, which no file holds. Set the variable {unset[0]} to it.")
    name = (_words(config.backend.command) or program.start)[0]
    if not shutil.which(Path(name).expanduser() if name.startswith("~") else name):
        raise BadInput(
            f"backend.command: {name} is not on the PATH. Install {exporter.title}, or name the words "
            f"that stand for `{shlex.join(program.start)}`."
        )


@dataclass(frozen=True)
class Started:
    url: str
    log: Path
    keeper: Worker
    api_key: str | None  # that it was told to ask for

    def ending(self) -> str | None:
        """How it ended, if it has."""
        status = self.keeper.call(call_of(Keeper.status))
        if status is None:
            return None
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - _LOG_TAIL_BYTES, 0))
            lines = [
                line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()
            ]
        last = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1] if lines else "")
        return f"the server ended with status {status} ({last[-300:] or 'and no output'})"


@contextmanager
def started(deployment: Deployment) -> Iterator[Started]:
    """Its config and log stay in the run's folder."""
    config = deployment.config
    exporter = EXPORTERS[config.backend.name]
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    (program,) = export_for(exporter, replace(deployment, port=port), version_to_start(config)).programs
    folders = (config.out / "servers" / str(number) for number in count())
    folder = next(path for path in folders if not path.exists())
    folder.mkdir(parents=True)
    file = write_settings(folder / file_name(exporter, program), program.settings)
    start, flags = _words(config.backend.command), _words(config.backend.flags)
    command = [
        *(map(os.path.expanduser, start) if start else program.start),
        *arguments_of(program, str(file)),
        *(exporter.random_weights if config.model.random_weights else ()),
        *flags,
    ]
    # A measurement sends no usage report.
    environment = {"DO_NOT_TRACK": "1", **program.environment, **os.environ}
    with closing(Worker(config.kernel_cache, Keeper.__module__, "server's keeper")) as keeper:
        keeper.call(call_of(Keeper.start, command, environment, folder / "server.log"))
        yield Started(f"http://{HOST}:{port}", folder / "server.log", keeper, _api_key(command, config))
        keeper.call(call_of(Keeper.stop))  # closing then kills whatever is left of the group


def _words(text: str | None) -> list[str]:
    return [revealed(word) for word in shlex.split(text or "")]


def _api_key(command: list[str], config: Config) -> str | None:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = (value for flag, value in pairwise(words) if flag.replace("_", "-") == "--api-key")
    return next(given, os.environ.get("VLLM_API_KEY") if config.backend.name == "vllm" else None)
