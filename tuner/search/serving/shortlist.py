"""`tune` for an engine: our runtime has made the shortlist, and the engine runs everything after it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.table import BACKENDS
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.serving.standings import Scored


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
        earlier = (default, *kept)
        if len(kept) < count and not any(
            job.backend.cannot_vary(e.trial.config, scored.trial.config) for e in earlier
        ):
            kept.append(scored)
    return kept
