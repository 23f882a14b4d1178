"""Sites that missed a deadline, and workers that help with a job."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "site_absences",
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("noted_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"], "fk_site_absences_model_name"),
        sa.PrimaryKeyConstraint("model_name", "client", name="pk_site_absences"),
    )
    op.create_table(
        "job_helpers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("is_ready", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], "fk_job_helpers_job_id"),
        sa.PrimaryKeyConstraint("id", name="pk_job_helpers"),
    )
    op.add_column("site_work", sa.Column("helper_id", sa.String()))
