"""`tune` for an engine: our runtime has made the shortlist, and the engine runs everything after it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.table import BACKENDS
from servetune.tuner.base.identity import identity
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.serving.standings import Scored
from servetune.tuner.trials.trial import Trial


@contextmanager
def moved_to_its_engine(job: Job[Any]) -> Iterator[None]:
    job.backend.close()  # the engine needs its memory
    with BACKENDS[job.config.backend.name].open(BackendRequest(job.config, job.config.device)) as pool:
        job.pool = pool
        job.note(*job.backend.load_once(job.config).notes)
        yield


def distinct_there(job: Job[Any], default: Scored, ranked: Sequence[Scored], count: int) -> list[Scored]:
    """The best `count` that differ in a setting which the engine has."""
    kept: list[Scored] = []
    for scored in ranked:
        if len(kept) == count:
            break
        *earlier, own = (with_its_tiles(job, each.trial).config for each in (default, *kept, scored))
        if not any(job.backend.cannot_vary(config, own) for config in earlier):
            kept.append(scored)
    return kept


def with_its_tiles(job: Job[Any], trial: Trial, of_its_setup: Job[Any] | None = None) -> Trial:
    """Our own server takes the tiles that the search has tuned, in a file."""
    can, job = job.backend.capabilities, of_its_setup or job
    if not (can.starts_servers and can.takes_our_config) or trial.tiles == job.given_tiles.tiles:
        return trial
    file = job.config.home / "tiles" / f"{identity(trial.tiles)}.json"
    file.parent.mkdir(exist_ok=True)
    job.write_tiles(trial.tiles, dict(set(trial.tiles) - set(job.given_tiles.tiles)), str(file))
    return replace(trial, config=trial.config.changed({"gemm.tiles": str(file)}), base=trial.loaded_config)
