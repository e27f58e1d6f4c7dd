"""On our runtime, each setup has GEMMs of its own, and so its own tiles and step costs."""

from dataclasses import replace
from typing import Any

from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.tile_check import checked_tiles
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import TileService
from servetune.tuner.trials.settings import Settings


def job_under(job: Job[Any], setup: Settings) -> Job[Any]:
    """The job as if that were its config. It loads no weights, and raises BadInput if they do not divide."""
    config = setup.trial(job.config, ()).loaded_config
    if config == job.config:
        return job
    if not job.backend.capabilities.runs_our_runtime:
        return replace(job, config=config)
    loaded = replace(job.loaded, gemms=job.backend.ask(call_of(TileService.gemms, config)))
    given = TileSource(config).usable(loaded.weights, job.environment)
    return replace(job, config=config, loaded=loaded, given_tiles=checked_tiles(job, config, given, loaded))
