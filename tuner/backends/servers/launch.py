"""A server that is started from the export of a config, and ends when the tuner does at the latest."""

import os
import shlex
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import count, pairwise
from pathlib import Path
from secrets import token_hex

from packaging.version import Version

from servetune.runtime.base.errors import BadInput
from servetune.runtime.server.settings import KEY_VARIABLE
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.plugin_path import with_our_plugin
from servetune.tuner.backends.servers.server_log import cause_in
from servetune.tuner.base.secrets import revealed, stand_ins
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config
from servetune.tuner.exports import own_server
from servetune.tuner.exports.deployment import HOST, Deployment, Program
from servetune.tuner.exports.engines import (
    EXPORTERS,
    arguments_of,
    checked_version,
    export_for,
    file_name,
    write_json_files,
    write_settings,
)
from servetune.tuner.exports.own_settings import variables_of
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.gpu_lock import FOLDER_VARIABLE
from servetune.tuner.processes.keeper import Keeper
from servetune.tuner.processes.worker import Worker
from servetune.vllm_plugin.names import GEMM_VARIABLE, SECRET_VARIABLE, is_on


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
    if config.arm.name != "aggregated" and not exporter.is_ours:
        raise BadInput(
            f"arm: servetune starts no disaggregated roles of {exporter.title}. Start those with an export's "
            "launch.sh, and name their router in backend.url."
        )
    if config.model.random_weights and not (exporter.random_weights or exporter.is_ours):
        raise BadInput(f"model.random_weights is not supported on {exporter.title}. Use a checkpoint.")
    deployment = Deployment(config, None, "none")
    program = program_of(deployment)
    for key, value in flatten(config.backend.model_dump(), "backend.").items():
        if unset := [name for name in stand_ins(str(value)) if name not in os.environ]:
            raise BadInput(f"{key} needs a secret, which no file holds. Set the variable {unset[0]} to it.")
    name = start_words(deployment)[0]
    if not shutil.which(name, path=environment_of(config, program).get("PATH")):
        raise BadInput(
            f"backend.command: {name} is not on the PATH. Install {exporter.title}, or name the words "
            f"that stand for `{shlex.join(program.start)}`."
        )


def program_of(deployment: Deployment) -> Program:
    config = deployment.config
    (program,) = export_for(EXPORTERS[config.backend.name], deployment, version_to_start(config)).programs
    return program


def start_words(deployment: Deployment) -> list[str]:
    backend = deployment.config.backend
    if given := shlex.split(backend.command or ""):
        return list(map(revealed, map(os.path.expanduser, given)))
    return list(own_server.START if EXPORTERS[backend.name].is_ours else program_of(deployment).start)


def command_line(deployment: Deployment, folder: Path) -> list[str]:
    """It writes the engine's config file to `folder`."""
    config, program = deployment.config, program_of(deployment)
    exporter = EXPORTERS[config.backend.name]
    file = write_settings(folder / file_name(exporter, program), program.settings)
    write_json_files(folder, program)
    random_weights = exporter.random_weights if config.model.random_weights else ()
    of_the_job = own_server.start_overrides(deployment) if exporter.is_ours else random_weights
    return [*start_words(deployment), *map(revealed, arguments_of(program, str(file))), *of_the_job]


def environment_of(config: Config, program: Program) -> dict[str, str]:
    own = {name: revealed(value) for name, value in variables_of(config).items()}
    return {"DO_NOT_TRACK": "1", **program.environment, **os.environ, **own}  # no usage report is sent


@dataclass(frozen=True)
class Started:
    url: str
    log: Path
    keeper: Worker
    api_key: str | None  # that it was told to ask for
    live_secret: str | None
    wants_our_gemm: bool

    def ending(self) -> str | None:
        """How it ended, if it has."""
        status = self.keeper.call(call_of(Keeper.status))
        return None if status is None else f"the server ended with status {status} ({cause_in(self.log)})"


@contextmanager
def started(deployment: Deployment, with_route: bool = False) -> Iterator[Started]:
    """Its config and log stay in the run's folder. `with_route` asks our plugin for its route."""
    config = deployment.config
    with socket.create_server((HOST, 0)) as probe:
        deployment = replace(deployment, port=probe.getsockname()[1])
    folders = (config.out / "servers" / str(number) for number in count())
    folder = next(path for path in folders if not path.exists())
    folder.mkdir(parents=True)
    command, environment = command_line(deployment, folder), environment_of(config, program_of(deployment))
    is_ours = EXPORTERS[config.backend.name].is_ours
    if is_ours:  # it would wait forever for the GPUs' locks, which this job holds
        environment[FOLDER_VARIABLE] = str(folder)
    has_plugins = DIALECTS[config.backend.name].loads_our_plugin
    secret = token_hex(16) if has_plugins and with_route else None
    wants_our_gemm = has_plugins and is_on(environment.get(GEMM_VARIABLE))
    with ExitStack() as held:
        if secret or wants_our_gemm:
            environment = held.enter_context(with_our_plugin(environment | {SECRET_VARIABLE: secret or ""}))
        keeper = held.enter_context(
            closing(Worker(config.kernel_cache, Keeper.__module__, "server's keeper"))
        )
        log = folder / "server.log"
        api_key = (
            environment.get(KEY_VARIABLE)
            if is_ours
            else _api_key(command, environment if has_plugins else {})
        )
        keeper.call(call_of(Keeper.start, command, environment, log))
        yield Started(f"http://{HOST}:{deployment.port}", log, keeper, api_key, secret, wants_our_gemm)
        keeper.call(call_of(Keeper.stop))  # closing then kills whatever is left of the group


def _api_key(command: list[str], environment: Mapping[str, str]) -> str | None:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = (value for flag, value in pairwise(words) if flag.replace("_", "-") == "--api-key")
    return next(given, environment.get("VLLM_API_KEY"))
