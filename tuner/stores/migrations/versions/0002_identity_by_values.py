"""Studies say which format they began in, and outcomes which code measured them.

The rows of format 1 stay as they are. Their keys are digests of text that cannot be rebuilt from the store
alone, so stores/format_1.py looks them up when their study resumes.
"""

from alembic.op import add_column, drop_column
from sqlalchemy import JSON, Column, Integer

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    add_column("servetune_studies", Column("format", Integer, nullable=False, server_default="1"))
    drop_column("servetune_studies", "conditions_digest")
    add_column("servetune_outcomes", Column("measured_with", JSON))
