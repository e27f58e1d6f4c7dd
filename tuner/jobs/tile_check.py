"""Tiles that were tuned on another GPU or under other versions must prove right here before they serve."""

from dataclasses import replace

from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.given_tiles import GivenTiles
from servetune.tuner.jobs.job import Job
from servetune.tuner.trials.trial import Failure


def checked_tiles(job: Job[BuiltinBackend], config: Config, given: GivenTiles, loaded: Loaded) -> GivenTiles:
    """Timing a tile checks it, and the stored timing spares later jobs the check."""
    for note in given.notes:
        job.note(note)
    if not given.foreign or config.gemm.backend == "native" or loaded.triton_obstacle:
        return given
    timings, weights, tiles = job.timings(config), loaded.weights, dict(given.tiles)
    in_use = [shape for shape in given.foreign if shape.at(1) in weights]
    outcomes = {shape: timings.of(shape).get(tiles[shape]) for shape in in_use}
    if unchecked := tuple((shape, tiles[shape]) for shape, outcome in outcomes.items() if outcome is None):
        with progress_bar(f"Checking {len(unchecked)} tiles") as progress:
            job.backend.compile_tiles(unchecked)
            for done, (shape, tile) in enumerate(unchecked):
                outcomes[shape] = outcome = job.backend.time_tile(shape, tile, config.gemm.activations)
                timings.add(shape, tile, outcome)
                progress(done / len(unchecked))
    for shape, found in outcomes.items():
        if isinstance(found, Failure):
            job.note(f"{shape} runs on its default tile, since {tiles.pop(shape)} {found}.")
    return replace(given, tiles=tuple(tiles.items()))
