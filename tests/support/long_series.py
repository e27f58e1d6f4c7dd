"""Fills a store with a series, from one real run."""

from contextlib import closing
from pathlib import Path

import numpy as np
from sqlalchemy import insert, select

from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import series_runs


def extend_series(levels, name, home="servetune-home", noise=0.01):
    """Each level scales the throughput of the store's first run. A step also brings another torch."""
    rng, rows = np.random.default_rng(0), []
    with closing(Database(Path(home).resolve())) as database:
        first = database.read(select(series_runs))[0]
        for n, level in enumerate(levels):
            metrics = {key: v and v * rng.lognormal(0, noise) for key, v in first.summary["metrics"].items()}
            metrics["output_tok_s"] *= level
            environment = first.details["environment"] | {"versions": {"torch": f"2.{round(20 * level)}"}}
            summary = first.summary | {"metrics": metrics, "label": f"<b>={n}"}
            rows.append(
                {
                    "series": name,
                    "format": 1,
                    "summary": summary,
                    "details": first.details | {"environment": environment},
                }
            )
        with database.transaction() as connection:
            connection.execute(insert(series_runs), rows)
