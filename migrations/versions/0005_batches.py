"""Jobs that carry many requests, each with a report of its own; and schedules."""

import base64
import json

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("models", sa.Column("schedule_seconds", sa.Integer(), nullable=True))
    op.add_column("models", sa.Column("schedule_since", sa.DateTime(), nullable=True))
    op.add_column("jobs", sa.Column("batch_size", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("batch_key", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("scheduled_for", sa.DateTime(), nullable=True))
    op.add_column("jobs", sa.Column("work", sa.JSON(), nullable=True))
    op.add_column("jobs", sa.Column("parts", sa.JSON(), nullable=True))
    op.create_index("ix_unlearn_requests_job_id", "unlearn_requests", ["job_id"])
    op.execute(
        "UPDATE jobs SET batch_size = "
        "(SELECT count(*) FROM unlearn_requests WHERE job_id = jobs.id)"
    )
    is_whole = sa.text("records IS NULL")
    op.create_index(
        "ix_exclusions_whole",
        "exclusions",
        ["model_name"],
        postgresql_where=is_whole,
        sqlite_where=is_whole,
    )
    _keep_each_jobs_work()
    _move_reports()
    _index_people()


def _keep_each_jobs_work() -> None:
    jobs = sa.table(
        "jobs", sa.column("id"), sa.column("report", sa.JSON), sa.column("work", sa.JSON)
    )
    db = op.get_bind()
    for job_id in db.scalars(sa.select(jobs.c.id).where(jobs.c.report.is_not(None))).all():
        envelope = db.scalars(sa.select(jobs.c.report).where(jobs.c.id == job_id)).one()
        work = json.loads(base64.b64decode(envelope["payload"]))["predicate"]
        work.pop("job_of_request", None)  # what else it says of one request, a new report replaces
        db.execute(jobs.update().where(jobs.c.id == job_id).values(work=work))


def _move_reports() -> None:
    op.create_table(
        "reports",
        sa.Column("request_id", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("verdict", sa.String(), nullable=False),
        sa.Column("summary", sa.String(), nullable=False),
        sa.Column("envelope", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["request_id"], ["unlearn_requests.id"], name="fk_reports_request_id"
        ),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_reports_job_id"),
        sa.PrimaryKeyConstraint("request_id", "job_id", name="pk_reports"),
    )
    op.execute(
        """
        INSERT INTO reports
        SELECT request_id, id, verdict, summary, report FROM jobs WHERE report IS NOT NULL
        """
    )
    op.execute(  # of those that another request's job carried out
        """
        INSERT INTO reports
        SELECT r.id, j.id, j.verdict, j.summary, coalesce(r.report, j.report)
        FROM unlearn_requests r JOIN jobs j ON j.id = r.job_id
        WHERE j.request_id != r.id AND j.report IS NOT NULL
        """
    )
    op.execute("ALTER TABLE jobs DROP COLUMN report")
    op.execute("ALTER TABLE unlearn_requests DROP COLUMN report")


def _index_people() -> None:
    people = op.create_table(
        "named_people",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("request_id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", "request_id", name="pk_named_people"),
    )
    rows = sa.table("exclusions", sa.column("request_id"), sa.column("records", sa.JSON))
    named = {
        (name, row.request_id)
        for row in op.get_bind().execute(sa.select(rows))
        for name in row.records or ()
        if name.startswith("who:")
    }
    op.bulk_insert(people, [{"name": name, "request_id": request} for name, request in named])
