"""Tiles that were tuned on another GPU or under other versions must prove right here before they serve."""

from dataclasses import replace

from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.given_tiles import GivenTiles
from servetune.tuner.jobs.job import Job
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TileService
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.trial import Loaded


def checked_tiles(job: Job[BuiltinBackend], config: Config, given: GivenTiles, loaded: Loaded) -> GivenTiles:
    """Timing a tile checks it, and the stored timing spares later jobs the check."""
    job.note(*given.notes)
    if not given.foreign or config.gemm.backend == "native" or loaded.why_no_triton:
        return given
    timings, weights, tiles = job.timings(config), loaded.weights, dict(given.tiles)
    in_use = [shape for shape in given.foreign if shape.at(1) in weights]
    outcomes = {shape: timings.of(shape).get(tiles[shape]) for shape in in_use}
    if unchecked := tuple((shape, tiles[shape]) for shape, outcome in outcomes.items() if outcome is None):
        with progress_bar(f"Checking {len(unchecked)} tiles") as progress:
            job.backend.attempt(call_of(TileService.compile, unchecked))
            for done, (shape, tile) in enumerate(unchecked):
                timing = call_of(TileService.time, shape, tile, config.gemm.activations)
                outcomes[shape] = outcome = job.backend.attempt(timing)
                timings.add(shape, tile, outcome)
                progress(done / len(unchecked))
    for shape, found in outcomes.items():
        if isinstance(found, Failure):
            job.warn("tiles_unused", f"{shape} runs on its default tile, since {tiles.pop(shape)} {found}.")
    return replace(given, tiles=tuple(tiles.items()))
