"""Our tables as they are now. A change here, or to what a column holds, needs a revision in migrations/."""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData()


def _tile_columns() -> list[Column[Any]]:
    return [
        Column("id", Integer, primary_key=True),
        *(Column(name, Integer, nullable=False) for name in ("m", "n", "k", "experts")),
        Column("picks", Double, nullable=False),
        *(
            Column(name, Text, nullable=False)
            for name in ("weights", "activations", "device", "torch", "triton", "kernel")
        ),
        Column("tile", JSON, nullable=False),
    ]


studies = Table(
    "servetune_studies",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, unique=True),
    Column("conditions", JSON, nullable=False),
    Column("finished", Boolean, nullable=False),
    Column(
        "format", Integer, nullable=False, server_default="1"
    ),  # that it began in, and its conditions have
)

# Whatever a study has measured, in order.
outcomes = Table(
    "servetune_outcomes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study", Text, ForeignKey("servetune_studies.id"), nullable=False),
    Column("key", Text, nullable=False),
    Column("zipped_json", LargeBinary, nullable=False),
    Column("measured_with", JSON),  # null in the rows of format 1
    UniqueConstraint("study", "key"),
)

tile_timings = Table(
    "servetune_tile_timings",
    metadata,
    *_tile_columns(),
    Column("us", Double),
    Column("failure", Text),
    Column("study", Text),
    Index("servetune_tile_timings_by_shape", "n", "k", "m"),
)

# The end of one shape's search.
tuned_tiles = Table(
    "servetune_tuned_tiles",
    metadata,
    *_tile_columns(),
    Column("tuned_us", Double, nullable=False),
    Column("default_us", Double, nullable=False),
    Column("trials", Integer, nullable=False),
)

# The finished runs that have a tracking.series.
series_runs = Table(
    "servetune_series_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("series", Text, nullable=False, index=True),
    Column("format", Integer, nullable=False),  # of the result that both columns below are parts of
    Column("summary", JSON, nullable=False),
    Column("details", JSON, nullable=False),
)

# MLflow runs that are still open, or that their server has not received.
outbox = Table(
    "servetune_outbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("owner", Text, nullable=False, index=True),
    Column("server", Text, nullable=False),
    Column("run", JSON, nullable=False),
    Column("sent", Boolean, nullable=False),
)
