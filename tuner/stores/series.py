"""The runs of each tracking.series, oldest first. They outlast their folders, which a CI system deletes."""

from typing import Any, NamedTuple

from sqlalchemy import insert, select

from servetune.runtime.base.errors import BadInput
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import series_runs
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.results.base import RESULT_FORMAT, Result
from servetune.tuner.trials.results.trend import SeriesRun

_DETAILS = {"command", "config", "environment", "stored_as", "model_type"}


class SeriesEntry(NamedTuple):
    id: int
    run: SeriesRun
    metrics: Metrics


def add_to_its_series(database: Database, result: Result) -> None:
    config, stored = result.config, result.plain()
    summary = {key: stored[key] for key in ("finished_at", "mlflow_run_id", "metrics")}
    summary |= {
        "label": config.tracking.label,
        "folder": str(config.out),
        "failed_gates": result.failed_gates,
    }
    details = {key: stored[key] for key in _DETAILS}
    database.write(
        insert(series_runs).values(
            series=config.tracking.series, format=RESULT_FORMAT, summary=summary, details=details
        )
    )


def entries_of(database: Database, series: str) -> list[SeriesEntry]:
    columns = series_runs.c
    rows = database.read(
        select(columns.id, columns.format, columns.summary)
        .where(columns.series == series)
        .order_by(columns.id)
    )
    if any(row.format != RESULT_FORMAT for row in rows):
        raise BadInput(f"tracking.series: a newer servetune has added to {series!r}. Use that version.")
    return [
        SeriesEntry(row.id, SeriesRun.model_validate(row.summary), row.summary["metrics"]) for row in rows
    ]


def details_of(database: Database, entry: SeriesEntry) -> dict[str, Any]:
    """Its command, config and environment, as in its result.json."""
    return dict(database.read(select(series_runs.c.details).where(series_runs.c.id == entry.id))[0].details)


def series_names(database: Database) -> list[str]:
    return sorted(row.series for row in database.read(select(series_runs.c.series).distinct()))
