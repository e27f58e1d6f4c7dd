"""What a measured server got beside its config file. An export holds it, or names it."""

import shlex
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from servetune import __version__
from servetune.tuner.base.urls import MASK
from servetune.tuner.exports.deployment import Export, Exporter, release
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.exports.own_settings import variables_of, words_of
from servetune.tuner.exports.source import Source
from servetune.tuner.exports.variables import read_by
from servetune.vllm_plugin.names import GEMM_VARIABLE, is_on


def as_started(export: Export, exporter: Exporter, version: Version, source: Source) -> Export:
    backend, environment = source.config.backend, source.result.environment
    if backend.name not in EXPORTERS:
        return export
    measured_engine = EXPORTERS[backend.name]
    own = variables_of(source.config)
    inherited = read_by(measured_engine, environment.server_variables or {})
    variables = {name: value for name, value in inherited.items() if name not in own}
    caveats = list(export.caveats)
    if environment.server_variables is None:
        caveats.append("This run did not record its server's environment variables, so none is set here.")
    if backend.name != exporter.name:
        flags = shlex.join([*shlex.split(backend.flags or ""), *words_of(backend.args, measured_engine)])
        if given := list(filter(None, [flags, *(f"{k}={v}" for k, v in (variables | own).items())])):
            caveats.append(f"Left out, since it was given to {measured_engine.title}: {'; '.join(given)}.")
        return Export(export.programs, caveats)

    (program,) = export.programs  # no disaggregated roles are started
    if backend.command:
        caveats.append(
            f"backend.command: launch.sh runs `{shlex.join(program.start)}`, and the measured server was "
            f"started with `{backend.command}`."
        )
    measured = environment.versions.get(backend.name)
    if measured and not _is_release(measured, version):
        caveats.append(f"export.version: the measured server was {exporter.title} {measured}.")
    secrets = (*program.secrets, *(name for name, value in variables.items() if value == MASK))
    if secrets:
        caveats.append(f"No secret is stored. launch.sh needs these variables set: {', '.join(secrets)}.")
    if is_on((variables | own).get(GEMM_VARIABLE)):
        caveats.append(
            f"{GEMM_VARIABLE}=1 needs servetune {__version__} in vLLM's environment. Install it there with "
            "`pip install --no-deps`, which leaves that torch as it is. Without it, vLLM runs its own kernel."
        )
    program = replace(
        program,
        environment=program.environment | {k: v for k, v in variables.items() if v != MASK},
        secrets=secrets,
    )
    return Export([program], caveats)


def _is_release(reported: str, version: Version) -> bool:
    try:
        return release(Version(reported)) == release(version)
    except InvalidVersion:
        return False
