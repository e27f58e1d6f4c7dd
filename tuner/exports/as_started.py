"""What a measured server got beside its config file. An export holds it, or names it."""

import shlex
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from servetune.tuner.base.secrets import stand_ins
from servetune.tuner.base.urls import MASK
from servetune.tuner.exports.deployment import Export, Exporter, release
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.exports.source import Source
from servetune.tuner.exports.variables import read_by


def as_started(export: Export, exporter: Exporter, version: Version, source: Source) -> Export:
    backend, environment = source.config.backend, source.result.environment
    if backend.name not in EXPORTERS:
        return export
    flags = tuple(shlex.split(backend.flags or ""))
    variables = read_by(EXPORTERS[backend.name], environment.server_variables or {})
    caveats = list(export.caveats)
    if environment.server_variables is None:
        caveats.append("This run did not record its server's environment variables, so none is set here.")
    if backend.name != exporter.name:
        given = [*([shlex.join(flags)] if flags else []), *(f"{k}={v}" for k, v in variables.items())]
        if given:
            title = EXPORTERS[backend.name].title
            caveats.append(f"Left out, since it was given to {title}: {'; '.join(given)}.")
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
    secrets = (*stand_ins(" ".join(flags)), *(name for name, value in variables.items() if value == MASK))
    if secrets:
        caveats.append(f"No secret is stored. launch.sh needs these variables set: {', '.join(secrets)}.")
    program = replace(
        program,
        arguments=(*program.arguments, *flags),
        environment=program.environment | {k: v for k, v in variables.items() if v != MASK},
        secrets=secrets,
    )
    return Export([program], caveats)


def _is_release(reported: str, version: Version) -> bool:
    try:
        return release(Version(reported)) == release(version)
    except InvalidVersion:
        return False
