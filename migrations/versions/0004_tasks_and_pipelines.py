"""Frozen tensors, people, privacy, pipeline runs, and jobs that belong to no request."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _drop_work_in_progress()
    op.add_column("models", sa.Column("stored_privacy", sa.JSON(), nullable=True))
    op.add_column("models", sa.Column("privacy_sign", sa.String(), nullable=True))
    op.execute(  # SQLite takes a new foreign key only in this form
        "ALTER TABLE models ADD COLUMN frozen_key VARCHAR "
        "CONSTRAINT fk_models_frozen_key REFERENCES blobs (key)"
    )
    op.create_index("ix_models_frozen_key", "models", ["frozen_key"])
    op.add_column("clients", sa.Column("acknowledged_records", sa.Integer(), nullable=True))
    op.add_column("clients", sa.Column("replayed", sa.JSON(), nullable=True))
    op.add_column("exclusions", sa.Column("matched", sa.Integer(), nullable=True))
    for name, kind, default in [
        ("subject_count", sa.Integer(), sa.text("0")),
        ("is_for_every_site", sa.Boolean(), sa.false()),
    ]:
        op.add_column(
            "unlearn_requests", sa.Column(name, kind, nullable=False, server_default=default)
        )
    with op.batch_alter_table("jobs") as table:
        table.alter_column("request_id", existing_type=sa.String(), nullable=True)
        table.add_column(sa.Column("check", sa.JSON(), nullable=True))
    with op.batch_alter_table("site_work") as table:
        table.alter_column("job_id", existing_type=sa.String(), nullable=True)
    op.create_table(
        "pipeline_runs",
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("start_id", sa.String(), nullable=True),
        sa.Column("kept", sa.JSON(), nullable=False),
        sa.Column("withheld", sa.JSON(), nullable=False),
        sa.Column("counts", sa.JSON(), nullable=False),
        sa.Column("rounds_due", sa.Integer(), nullable=False),
        sa.Column("rounds_done", sa.Integer(), nullable=False),
        sa.Column("clients", sa.JSON(), nullable=False),
        sa.Column("staged_sha256", sa.String(), nullable=True),
        sa.Column("last_sha256", sa.String(), nullable=True),
        sa.Column("trusted_rounds", sa.Integer(), nullable=False),
        sa.Column("finished", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_pipeline_runs_job_id"),
        sa.ForeignKeyConstraint(["start_id"], ["checkpoints.id"], name="fk_pipeline_runs_start_id"),
        sa.PrimaryKeyConstraint("job_id", name="pk_pipeline_runs"),
    )
    op.execute("UPDATE models SET ways_back = '[]'")  # they have another form
    _note_signs_of_privacy()


def _drop_work_in_progress() -> None:
    """Orders and saved progress have another form now. A job that was running starts again."""
    op.execute(
        """
        UPDATE blobs SET expires_at = '2000-01-01 00:00:00'
        WHERE key IN (SELECT tensors_key FROM site_work)
           OR key IN (SELECT blob_key FROM artifacts WHERE job_id IS NOT NULL)
        """
    )
    op.execute("DELETE FROM site_work")
    op.execute("DELETE FROM artifacts WHERE job_id IS NOT NULL")


def _note_signs_of_privacy() -> None:
    """A round with no client's update, or with several that are all the same."""
    op.execute(
        """
        UPDATE models SET privacy_sign = 'identical-updates' WHERE name IN (
            SELECT model_name FROM updates WHERE committed AND client != ''
            GROUP BY model_name, run, number HAVING count(*) > 1 AND count(DISTINCT sha256) = 1
        )
        """
    )
    op.execute(
        """
        UPDATE models SET privacy_sign = 'no-updates' WHERE name IN (
            SELECT model_name FROM rounds WHERE CAST(clients AS TEXT) = '[]'
        )
        """
    )
