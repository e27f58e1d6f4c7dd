"""`tune` for an engine: our runtime has made the shortlist, and the engine runs everything after it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from servetune.tuner.backends.pool import Pool
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.serving.standings import Scored


@contextmanager
def moved_to_its_engine(job: Job) -> Iterator[None]:
    from servetune.tuner.backends.servers.backend import ExternalBackend

    job.backend.stop()  # the engine needs its memory
    engine = ExternalBackend(job.config, job.config.device)
    try:
        for note in engine.load(job.config).notes:
            job.note(note)
        job.pool = Pool([engine])
        yield
    finally:
        engine.stop()


def distinct_there(job: Job, default: Scored, ranked: Sequence[Scored], count: int) -> list[Scored]:
    """The best `count` that differ in a setting which the engine has."""
    kept: list[Scored] = []
    for scored in ranked:
        earlier = (default, *kept)
        if len(kept) < count and not any(
            job.backend.cannot_vary(e.trial.config, scored.trial.config) for e in earlier
        ):
            kept.append(scored)
    return kept
