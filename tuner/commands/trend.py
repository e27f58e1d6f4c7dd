"""`servetune trend`: the report of a series of runs, from the store."""

from contextlib import closing
from functools import cache
from typing import Any

from servetune.dashboards.formats.files import report_files
from servetune.dashboards.formats.terminal import summary
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.trend import trend_of
from servetune.tuner.base.console import results
from servetune.tuner.base.files import write_all
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.stores.results import write_result
from servetune.tuner.stores.series import details_of, entries_of, series_names
from servetune.tuner.trials.results.base import RESULT_FORMAT, now
from servetune.tuner.trials.results.trend import TrendResult

_MOST_NAMES = 20


def run(invocation: Invocation) -> None:
    given, config = invocation.given, invocation.given.provisional
    series = config.tracking.series
    if not series:
        raise BadInput("tracking.series is missing. Give the name that the runs were made with.")
    if "tracking.label" in invocation.typed_keys:
        raise BadInput("tracking.label names one run, and `trend` shows them all. Leave it out.")
    run_folder.check_unused(config.out)
    if not (config.search.storage or store_file(config.home).is_file()):
        raise _no_runs(series, str(config.home), [])
    with closing(Database(config.home, given.as_given("search.storage"))) as database:
        entries = entries_of(database, series)
        if not entries:
            raise _no_runs(series, database.public_url or str(config.home), series_names(database))

        @cache
        def details(run: int) -> dict[str, Any]:
            stored = details_of(database, entries[run])
            return stored | {"config": config.filling_in(stored["config"])}

        trend = trend_of(
            series, [entry.run for entry in entries], [entry.metrics for entry in entries], details
        )
        latest = details(len(entries) - 1)
    result = TrendResult(
        **latest | {"command": invocation.command},
        format=RESULT_FORMAT,
        metrics=entries[-1].metrics,
        notes=[],
        mlflow_run_id=None,
        finished_at=now(),
        trend=trend,
    )
    config.out.mkdir(parents=True, exist_ok=True)
    write_all(config.out, report_files(result, config.out))
    write_result(config.out, result)
    results.print(summary(result, config.out))


def _no_runs(series: str, store: str, known: list[str]) -> BadInput:
    others = f" Its series are {', '.join(map(repr, known[:_MOST_NAMES]))}." if known else ""
    return BadInput(
        f"tracking.series: {store} holds no run of {series!r}.{others} "
        "Give `measure` or `capacity` that name to begin it, or name the home that has it."
    )
