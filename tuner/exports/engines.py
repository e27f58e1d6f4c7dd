"""From a deployment to the files and commands of one engine's release."""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

import yaml
from packaging.version import InvalidVersion, Version

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import write, write_json
from servetune.tuner.base.secrets import as_shell_word
from servetune.tuner.exports.deployment import Deployment, Export, Exporter, Program, release
from servetune.tuner.exports.native import ListsInline
from servetune.tuner.exports.own_server import SERVETUNE
from servetune.tuner.exports.own_settings import with_own_settings
from servetune.tuner.exports.sglang import SGLANG
from servetune.tuner.exports.trtllm import TRTLLM
from servetune.tuner.exports.vllm import VLLM

EXPORTERS = {exporter.name: exporter for exporter in (TRTLLM, VLLM, SGLANG, SERVETUNE)}


def checked_version(exporter: Exporter, named: str | None, key: str) -> Version:
    try:
        version = Version(named) if named else exporter.newest
    except InvalidVersion:
        raise BadInput(f"{key}: {named!r} is not a release. Write one such as {exporter.newest}.") from None
    if release(version) < release(exporter.oldest):
        raise BadInput(f"{key}: {exporter.title} {version} is too old. Use {exporter.oldest} or newer.")
    return version


def export_for(exporter: Exporter, deployment: Deployment, version: Version) -> Export:
    unscheduled = []
    if deployment.draft_ranges and (reason := exporter.why_no_schedule(deployment, version)):
        deployment = deployment.with_one_draft_length()
        unscheduled.append(
            f"draft.schedule: {reason}. Every batch gets {deployment.config.draft.tokens} drafts, which is "
            "the schedule's length at the measured load."
        )
    export = exporter.export(deployment, version)
    if not exporter.is_ours:
        export = Export(export.programs, [*unscheduled, *deployment.caveats(), *export.caveats])
    export = with_own_settings(export, exporter, deployment.config)
    caveats = list(export.caveats)
    if release(version) > release(exporter.newest):
        caveats.append(
            f"These are the fields of {exporter.title} {exporter.newest}, the newest that is known."
        )
    return Export(export.programs, list(dict.fromkeys(caveats)))


def file_name(exporter: Exporter, program: Program) -> str:
    return f"{exporter.name}{'' if program.role == 'aggregated' else f'-{program.role}'}.yaml"


def arguments_of(program: Program, file: str) -> list[str]:
    parts = {"{config}": file, "{folder}": str(Path(file).parent), "{name}": Path(file).name}
    parts |= {f"{{folder}}/{name}": str(Path(file).with_name(name)) for name in program.json_files}
    return [parts.get(argument, argument) for argument in program.arguments]


def write_settings(file: Path, settings: object, remarks: Sequence[str] = ()) -> Path:
    return write(file, _comment(remarks) + yaml.dump(settings, Dumper=ListsInline, sort_keys=False))


def write_json_files(folder: Path, program: Program) -> list[Path]:
    return [write_json(folder / name, content) for name, content in program.json_files.items()]


def launch_script(exporter: Exporter, export: Export, remarks: Sequence[str]) -> str:
    """Several programs run side by side, each on GPUs of its own, and end together."""
    lines, first_gpu, alone = [], 0, len(export.programs) == 1
    for program in export.programs:
        environment = dict(program.environment)
        if program.gpus and not alone:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                map(str, range(first_gpu, first_gpu + program.gpus))
            )
            first_gpu += program.gpus
        quote = as_shell_word if program.secrets else shlex.quote
        variables = "".join(f"{name}={quote(value)} " for name, value in environment.items())
        words = [*program.start, *arguments_of(program, file_name(exporter, program))]
        command = " ".join(map(quote, words))
        lines += [f': "${{{name}:?Set it to the secret that the server needs.}}"' for name in program.secrets]
        lines.append(f'{variables}exec {command} "$@"' if alone else f"{variables}{command} &")
    if not alone:
        lines = ["trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT", *lines, "wait -n"]
    return "\n".join(
        ["#!/usr/bin/env bash", f'{_comment(remarks)}cd -- "$(dirname -- "$0")" || exit', *lines, ""]
    )


def _comment(remarks: Sequence[str]) -> str:
    """A path in a remark may hold a line break, which would end the comment."""
    printable = ("".join(c if c.isprintable() else " " for c in remark) for remark in remarks)
    wrapped = (
        textwrap.wrap(remark, 108, subsequent_indent="  ", break_on_hyphens=False) for remark in printable
    )
    return "".join(f"# {line}\n" for lines in wrapped for line in lines)
