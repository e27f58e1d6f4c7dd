"""A table for the runs of a series."""

from alembic.op import create_table
from sqlalchemy import JSON, Column, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    create_table(
        "servetune_series_runs",
        Column("id", Integer, primary_key=True),
        Column("series", Text, nullable=False, index=True),
        Column("format", Integer, nullable=False),
        Column("summary", JSON, nullable=False),
        Column("details", JSON, nullable=False),
    )
