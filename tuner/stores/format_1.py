"""How format 1 keyed what it stored: by digests of display text, which is frozen here.

Nothing else may call these to show a value, and they must never change.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from servetune.kernels.gemm.tile_table import Origin
from servetune.kernels.gemm.tiles import Tile, Tiles
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.base.identity import digest
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.conditions import Conditions
from servetune.tuner.stores.steps import StudyStep

KNOBS = ("draft_length", "max_batch", "prefill_chunk", "concurrency")


def conditions(stored: Mapping[str, Any], now: Conditions, tiles: Tiles) -> Conditions:
    """A study's conditions in today's terms. `tiles` are those that it is given now."""
    labelled = {key: value for key, value in stored.items() if key.startswith("the ")}
    versions = {key.split()[1]: value for key, value in labelled.items() if key.endswith(" version")}
    tiles_digest = labelled["the tile table"]
    has_same_tiles = tiles_digest == digest(_tiles_text(tiles))
    # One digest stood for both kernels.
    began_with = {name: versions.get("gemm_kernel") for name in now.measured_with} | {"measurement": 1}
    if "shipped_tiles" in began_with:
        began_with["shipped_tiles"] = now.measured_with["shipped_tiles"] if has_same_tiles else tiles_digest
    return Conditions(
        labelled["the device"],
        versions,
        {key: value for key, value in stored.items() if key not in labelled},
        labelled["the prompts"],
        now.own_tiles if has_same_tiles or now.own_tiles is None else tiles_digest,
        KNOBS,
        began_with,
    )


def key_of(step: StudyStep) -> str:
    configs = [trial.config for trial in step.trials]
    lineup = [f"{settings_text(trial.config)} {_tiles_text(trial.tiles)}" for trial in step.trials]
    match step.kind:
        case "default" | "tiles":
            return step.kind
        case "control":
            return f"control/{configs[0].draft.length}"
        case "sizes":
            return f"sizes/{digest(lineup[0])}"
        case "trial" if configs[0].backend.url:
            return f"clients/{configs[0].workload.concurrency}"
        case "trial":
            return f"trial/{digest(settings_text(configs[0]))}"
    return "/".join([step.kind, digest(lineup), *map(str, step.turn)])


def is_trial(key: str) -> bool:
    return key.startswith(("trial/", "clients/"))


def upgraded(key: str, stored: bytes) -> bytes:
    """An outcome's JSON, as format 2 would have written it."""
    if not is_trial(key):
        return stored
    value = json.loads(stored)
    if key.startswith("clients/"):
        settings, outcome = {"concurrency": int(key.removeprefix("clients/"))}, value
    else:
        settings, outcome = value["knobs"], value["outcome"]
        settings["graphs"] = {name: settings.pop(name) for name in ("batch_sizes", "padding")}
    return json.dumps({"settings": settings, "outcome": outcome}).encode()


def settings_text(config: Config) -> str:
    sizes = ",".join(map(str, config.graphs.batch_sizes))
    drafts = f", draft length {config.draft.tokens}" if config.draft.tokens else ""
    chunk = (config.engine if config.arm.name == "aggregated" else config.context).prefill_chunk
    return (
        f"[{sizes}] {'padded' if config.graphs.padding else 'exact'}{drafts}, "
        f"batch {config.engine.max_batch}, chunk {chunk}, {config.workload.concurrency} clients"
    )


def tile_text(tile: Tile) -> str:
    return (
        f"{tile.design} {tile.block_m}x{tile.block_n} u{tile.unroll} "
        f"k{tile.split_k} w{tile.warps} s{tile.stages}"
    )


def tile_study_name(shape: Shape, origin: Origin, tiles: Iterable[Tile]) -> str:
    routed = f" x{shape.experts} experts, {shape.picks:g} picked" if shape.experts else ""
    grouped = f" {shape.weights}{routed}" if shape.is_grouped else ""
    timed_on = {
        name: getattr(origin, name) for name in ("device", "torch", "triton", "kernel", "activations")
    }
    space = digest([timed_on, sorted(map(tile_text, tiles))])
    return f"tiles M={shape.m} N={shape.n} K={shape.k}{grouped} {space}"


def _tiles_text(tiles: Tiles) -> str:
    """As Python printed that tuple."""

    def text(kind: str, value: object, names: str) -> str:
        return f"{kind}({', '.join(f'{name}={getattr(value, name)!r}' for name in names.split())})"

    pairs = [
        f"({text('Shape', shape, 'm n k weights experts picks')}, "
        f"{text('Tile', tile, 'design block_m block_n unroll split_k warps stages')})"
        for shape, tile in tiles
    ]
    return f"({', '.join(pairs)}{',' if len(pairs) == 1 else ''})"
