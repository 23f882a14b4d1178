"""How fast a worker runs each model, and which sites train on canaries."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("models", sa.Column("pace", sa.JSON()))
    planted = sa.Column("has_canaries", sa.Boolean(), nullable=False, server_default=sa.false())
    op.add_column("clients", planted)
