"""Studies, their outcomes, tile timings and the outbox."""

from typing import Any

from alembic.op import create_index, create_table
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text, UniqueConstraint

revision = "0001"
down_revision = None


def upgrade() -> None:
    create_table(
        "servetune_studies",
        Column("id", Text, primary_key=True),
        Column("name", Text, unique=True),
        *_required(conditions=JSON, conditions_digest=Text, finished=Boolean),
    )
    create_table(
        "servetune_outcomes",
        Column("id", Integer, primary_key=True),
        Column("study", Text, ForeignKey("servetune_studies.id"), nullable=False),
        *_required(key=Text, zipped_json=LargeBinary),
        UniqueConstraint("study", "key"),
    )
    create_table(
        "servetune_tile_timings",
        *_tile_columns(),
        Column("us", Double),
        Column("failure", Text),
        Column("study", Text),
    )
    create_index("servetune_tile_timings_by_shape", "servetune_tile_timings", ["n", "k", "m"])
    create_table(
        "servetune_tuned_tiles",
        *_tile_columns(),
        *_required(tuned_us=Double, default_us=Double, trials=Integer),
    )
    create_table(
        "servetune_outbox",
        Column("id", Integer, primary_key=True),
        Column("key", Text, nullable=False, unique=True),
        Column("owner", Text, nullable=False, index=True),
        *_required(server=Text, run=JSON, sent=Boolean),
    )


def _required(**types: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in types.items()]


def _tile_columns() -> list[Column[Any]]:
    return [
        Column("id", Integer, primary_key=True),
        *_required(m=Integer, n=Integer, k=Integer, weights=Text, experts=Integer, picks=Double),
        *_required(activations=Text, device=Text, torch=Text, triton=Text, kernel=Text, tile=JSON),
    ]
