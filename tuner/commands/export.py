"""`servetune export`: a finished run's config, as the files that an engine starts from."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import servetune
from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights.stored_config import StoredConfig
from servetune.tuner.backends.builtin import expand_head
from servetune.tuner.base.console import results, say
from servetune.tuner.base.files import read_text, write, write_json
from servetune.tuner.base.text import as_typed, flatten
from servetune.tuner.config.combinations import check_ranks
from servetune.tuner.config.schema import UNMEASURED, Config
from servetune.tuner.exports.as_started import as_started
from servetune.tuner.exports.deployment import Deployment, Exporter
from servetune.tuner.exports.engines import (
    EXPORTERS,
    checked_version,
    export_for,
    file_name,
    launch_script,
    write_json_files,
    write_settings,
)
from servetune.tuner.exports.heads import own_head, servable_head
from servetune.tuner.exports.source import Source, exportable
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation
from servetune.vllm_plugin.names import TILES_VARIABLE

PROVENANCE_FORMAT = 1
_TILES_FILE = "tiles.json"  # launch.sh starts the server in its own folder
_LOCAL_MODEL = "model.path: {} is not copied. Where it lies elsewhere, run `launch.sh model.path=FOLDER`."
# What may differ where the config is deployed.
_CHANGEABLE = (
    *("model.path", "draft.path", "parallel.tp", "parallel.ep", "parallel.attention_dp"),
    *("context.tp", "context.ep", "context.attention_dp"),
)


def run(invocation: Invocation) -> None:
    own = invocation.given.provisional
    request, out = own.export, own.out
    if not (request.source and request.target):
        raise BadInput(
            "`export` needs a run and an engine. For example: export.from=RUN_FOLDER export.target=vllm"
        )
    exporter = EXPORTERS[request.target]
    version = checked_version(exporter, request.version, "export.version")
    source = exportable(request.source, request.config, own)
    config, changes = _deployed(source, own, invocation.typed_keys)
    config = config.changed(_serve_keys(own, invocation.typed_keys, exporter))
    run_folder.check_unused(
        out, also=("launch.sh", "provenance.json", f"{exporter.name}*.yaml", "sglang*.json")
    )

    is_in_vllm = config.backend.uses_our_gemm and exporter.name == config.backend.name
    tiles = source.tile_table if is_in_vllm or exporter.is_ours else None
    table = tiles and read_text(tiles, "gemm.tiles")
    if table and is_in_vllm:
        config = config.changed({f"backend.env.{TILES_VARIABLE}": _TILES_FILE})
    try:
        deployment = _deployment(source, config, exporter, out / "head")
        export = export_for(exporter, replace(deployment, tiles_file=_TILES_FILE if table else None), version)
    except BadInput:
        shutil.rmtree(out / "head", ignore_errors=True)  # it was not there before
        raise
    export = as_started(export, exporter, version, source)
    if exporter.is_ours and Path(config.model.path).is_absolute():
        export = replace(export, caveats=[*export.caveats, _LOCAL_MODEL.format(config.model.path)])
    warnings = [
        *source.warnings,
        *(f"{key}={as_typed(value)} was not measured." for key, value in changes.items()),
    ]
    heading = f"For {exporter.title} {version}, from servetune {servetune.__version__}. {source.summary}"

    out.mkdir(parents=True, exist_ok=True)
    remarks = [*(f"WARNING: {warning}" for warning in warnings), heading]
    files = [
        write_settings(out / file_name(exporter, program), program.settings, [*remarks, *export.caveats])
        for program in export.programs
        if program.settings
    ]
    files += {file: None for program in export.programs for file in write_json_files(out, program)}
    if table:
        files.append(write(out / _TILES_FILE, table))
    script = write(out / "launch.sh", launch_script(exporter, export, remarks))
    script.chmod(0o755)
    provenance = {
        "format": PROVENANCE_FORMAT,
        "servetune": servetune.__version__,
        "engine": {"name": exporter.name, "version": str(version)},
        "files": [file.name for file in files],
        "source": source.provenance,
        "config": config.of_a_trial(),
        "changes": changes,
        "warnings": warnings,
        "not_expressed": export.caveats,
    }
    write_json(out / "provenance.json", provenance)
    for caveat in export.caveats:
        say(caveat, "yellow")
    for warning in warnings:
        results.print(f"WARNING: {warning}", style="bold red")
    results.print(
        "\n".join(
            [heading, *(f"Wrote:    {file}" for file in files), f"Start it: {shlex.quote(str(script))}"]
        )
    )


def _deployment(source: Source, config: Config, exporter: Exporter, head_folder: Path) -> Deployment:
    """A model that is named anew is read only if it is at hand."""
    result, is_at_hand = source.result, Path(config.model.path).is_dir()
    readable = config if is_at_hand else config.model_copy(update={"model": source.config.model})
    stored_as, model_type, model = result.stored_as, result.model_type, readable.model
    if model.path != result.config.model.path:  # which is also that of a comparison's first side
        stored = StoredConfig(model.path, model.random_weights, model.revision)
        stored_as, model_type = stored.format_name, stored.model_type
    head = (
        own_head(config, head_folder)
        if exporter.is_ours
        else servable_head(readable, head_folder, partial(expand_head, readable))
    )
    return Deployment(config, head, stored_as, model_type)


def _serve_keys(own: Config, typed_keys: Sequence[str], exporter: Exporter) -> dict[str, Any]:
    typed = {key: own.value_of(key) for key in typed_keys if key.startswith("serve.")}
    if typed and not exporter.is_ours:
        raise BadInput(
            f"{next(iter(typed))} is for export.target=servetune. Give launch.sh {exporter.title}'s own flag."
        )
    return typed


def _deployed(source: Source, own: Config, typed_keys: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """The run's config with the keys that were typed beside `export`, and those that changed it."""
    typed = [key for key in typed_keys if key.partition(".")[0] not in (*UNMEASURED, "home", "out")]
    if fixed := [key for key in typed if key not in _CHANGEABLE and not key.startswith("hydra")]:
        raise BadInput(
            f"{fixed[0]}: an export holds what was measured. Measure that first. Here, only "
            f"{', '.join(_CHANGEABLE)} may differ."
        )
    before, wanted = flatten(source.config.plain()), flatten(own.plain())
    changes = {key: wanted[key] for key in typed if key in _CHANGEABLE and wanted[key] != before[key]}
    for name in ("tp", "ep", "attention_dp"):  # the context role follows, as it does in a run
        follows = (
            before[f"context.{name}"] == before[f"parallel.{name}"] and source.config.arm.name != "aggregated"
        )
        if follows and f"parallel.{name}" in changes and f"context.{name}" not in typed:
            changes[f"context.{name}"] = changes[f"parallel.{name}"]
    if "draft.path" in changes and not source.config.draft.has_a_head:
        raise BadInput("draft.path: the run had no head. Measure one with this head first.")
    # A commit belongs to the repository that was measured.
    unpinned = {f"{name}.revision": None for name in ("model", "draft") if f"{name}.path" in changes}
    config = source.config.changed(
        changes | unpinned | ({"draft.name": "eagle3"} if "draft.path" in changes else {})
    )
    check_ranks(config)
    return config, changes
