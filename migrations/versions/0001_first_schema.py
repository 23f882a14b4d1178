"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("expires_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index("ix_blobs_expires_at", "blobs", ["expires_at"])
    op.create_index("ix_blobs_model_name", "blobs", ["model_name"])
    op.create_table(
        "events",
        sa.Column("seq", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("time", sa.String(), nullable=False),
        sa.Column("actor", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("model", sa.String()),
        sa.Column("request", sa.String()),
        sa.Column("clients", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("details", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("previous", sa.String(), nullable=False),
        sa.Column("hash", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index("ix_events_action_seq", "events", ["action", "seq"])
    op.create_index("ix_events_actor_action_seq", "events", ["actor", "action", "seq"])
    op.create_index("ix_events_model_action_seq", "events", ["model", "action", "seq"])
    op.create_index("ix_events_actor_seq", "events", ["actor", "seq"])
    op.create_index("ix_events_model_seq", "events", ["model", "seq"])
    op.create_index("ix_events_request_seq", "events", ["request", "seq"])
    op.create_index("ix_events_time_seq", "events", ["time", "seq"])
    op.create_table(
        "idempotency_keys",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("content", sa.String(), nullable=False),
        sa.Column("made", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_index("ix_idempotency_keys_created_at", "idempotency_keys", ["created_at"])
    op.create_table(
        "models",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("stored_spec", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("classes", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("clean_start", sa.Boolean(), nullable=False),
        sa.Column("keep_deltas", sa.Boolean(), nullable=False),
        sa.Column("id_key", sa.String(), nullable=False),
        sa.Column("head_checkpoint_id", sa.String()),
        sa.Column("fingerprint", sa.JSON(none_as_null=True)),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "signing_keys",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("public_pem", sa.String(), nullable=False),
        sa.Column("private_pem", sa.String()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "tokens",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("secret_sha256", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("label", sa.String()),
        sa.Column("models", sa.JSON(none_as_null=True)),
        sa.Column("client", sa.String()),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
        sa.UniqueConstraint("secret_sha256"),
    )
    op.create_table(
        "webhooks",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("secret", sa.String(), nullable=False),
        sa.Column("told_up_to", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("not_before", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
    )
    op.create_table(
        "clients",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("pseudonym", sa.String(), nullable=False),
        sa.Column("rounds", sa.Integer(), nullable=False),
        sa.Column("examples", sa.Double(), nullable=False),
        sa.Column("agent_seen_at", sa.DateTime()),
        sa.Column("acknowledged_exclusions", sa.String()),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("model_name", "name"),
    )
    op.create_index("ix_clients_name", "clients", ["name"])
    op.create_table(
        "datasets",
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("records", sa.Integer(), nullable=False),
        sa.Column("blob_key", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["blob_key"], ["blobs.key"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.PrimaryKeyConstraint("model_name", "role", "name"),
    )
    op.create_index("ix_datasets_blob_key", "datasets", ["blob_key"])
    op.create_table(
        "event_clients",
        sa.Column("pseudonym", sa.String(), nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["seq"], ["events.seq"]),
        sa.PrimaryKeyConstraint("pseudonym", "seq"),
    )
    op.create_table(
        "event_notes",
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("salt", sa.String(), nullable=False),
        sa.Column("text", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["seq"], ["events.seq"]),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_table(
        "stretches",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("sealed", sa.Boolean(), nullable=False),
        sa.Column("totals_key", sa.String()),
        sa.Column("updates", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["totals_key"], ["blobs.key"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_stretches_model_name", "stretches", ["model_name"])
    op.create_index("ix_stretches_totals_key", "stretches", ["totals_key"])
    op.create_table(
        "checkpoints",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("parent_id", sa.String()),
        sa.Column("blob_key", sa.String()),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("forgets", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("last_round", sa.Integer(), nullable=False),
        sa.Column("stretch_id", sa.Integer()),
        sa.Column("fingerprint", sa.JSON(none_as_null=True)),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["blob_key"], ["blobs.key"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["parent_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["stretch_id"], ["stretches.id"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_checkpoints_blob_key", "checkpoints", ["blob_key"])
    op.create_index("ix_checkpoints_model_name", "checkpoints", ["model_name"])
    op.create_table(
        "client_sums",
        sa.Column("stretch_id", sa.Integer(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("blob_key", sa.String(), nullable=False),
        sa.Column("rounds", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["blob_key"], ["blobs.key"]),
        sa.ForeignKeyConstraint(["stretch_id"], ["stretches.id"]),
        sa.PrimaryKeyConstraint("stretch_id", "client"),
    )
    op.create_index("ix_client_sums_blob_key", "client_sums", ["blob_key"])
    op.create_table(
        "rounds",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("run", sa.String(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("base_id", sa.String(), nullable=False),
        sa.Column("result_id", sa.String(), nullable=False),
        sa.Column("clients", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("lr", sa.Double()),
        sa.Column("set_aside", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["base_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["result_id"], ["checkpoints.id"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("model_name", "run", "number"),
    )
    op.create_table(
        "unlearn_requests",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("granularity", sa.String(), nullable=False),
        sa.Column("clients", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("record_hashes", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("record_count", sa.Integer(), nullable=False),
        sa.Column("classes", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("scope_digest", sa.String(), nullable=False),
        sa.Column("scope_commitment", sa.String(), nullable=False),
        sa.Column("readmitted", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("method", sa.String(), nullable=False),
        sa.Column("parameters", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("hold_training", sa.Boolean(), nullable=False),
        sa.Column("promote_on_pass", sa.Boolean(), nullable=False),
        sa.Column("set_aside_rounds", sa.Boolean(), nullable=False),
        sa.Column("reference", sa.String()),
        sa.Column("ground", sa.String()),
        sa.Column("received_on", sa.Date(), nullable=False),
        sa.Column("due_on", sa.Date(), nullable=False),
        sa.Column("legal_hold", sa.Boolean(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("promoted_at", sa.DateTime()),
        sa.Column("promoted_checkpoint_id", sa.String()),
        sa.Column("purge_record", sa.JSON(none_as_null=True)),
        sa.Column("purged_at", sa.DateTime()),
        sa.Column("receipt", sa.JSON(none_as_null=True)),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["promoted_checkpoint_id"], ["checkpoints.id"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_unlearn_requests_model_name", "unlearn_requests", ["model_name"])
    op.create_table(
        "updates",
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("run", sa.String(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("base_id", sa.String(), nullable=False),
        sa.Column("examples", sa.Double(), nullable=False),
        sa.Column("sha256", sa.String()),
        sa.Column("blob_key", sa.String()),
        sa.Column("committed", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["base_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["blob_key"], ["blobs.key"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.PrimaryKeyConstraint("model_name", "run", "number", "client"),
    )
    op.create_index("ix_updates_blob_key", "updates", ["blob_key"])
    op.create_index("ix_updates_committed", "updates", ["committed"])
    op.create_index("ix_updates_model_name_client", "updates", ["model_name", "client"])
    op.create_table(
        "jobs",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("request_id", sa.String(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("queue", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("started_at", sa.DateTime()),
        sa.Column("finished_at", sa.DateTime()),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("progress", sa.Double(), nullable=False),
        sa.Column("stage", sa.String()),
        sa.Column("waiting_for", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("error", sa.String()),
        sa.Column("fence", sa.Integer(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("memory_failures", sa.Integer(), nullable=False),
        sa.Column("deadline", sa.DateTime(), nullable=False),
        sa.Column("input_checkpoint_id", sa.String()),
        sa.Column("checkpoint_id", sa.String()),
        sa.Column("verdict", sa.String()),
        sa.Column("summary", sa.String()),
        sa.Column("report", sa.JSON(none_as_null=True)),
        sa.Column("uninvolved", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("seconds_per_example", sa.Double()),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["input_checkpoint_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["request_id"], ["unlearn_requests.id"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_jobs_checkpoint_id", "jobs", ["checkpoint_id"])
    op.create_index("ix_jobs_request_id", "jobs", ["request_id"])
    op.create_index("ix_jobs_state", "jobs", ["state"])
    op.create_table(
        "request_secrets",
        sa.Column("request_id", sa.String(), nullable=False),
        sa.Column("salt", sa.String(), nullable=False),
        sa.Column("scope", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("reason", sa.String()),
        sa.Column("extension_reason", sa.String()),
        sa.Column("unmatched_ids", sa.JSON(none_as_null=True)),
        sa.ForeignKeyConstraint(["request_id"], ["unlearn_requests.id"]),
        sa.PrimaryKeyConstraint("request_id"),
    )
    op.create_table(
        "artifacts",
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("checkpoint_id", sa.String(), nullable=False),
        sa.Column("job_id", sa.String()),
        sa.Column("blob_key", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["blob_key"], ["blobs.key"]),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["checkpoints.id"]),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.PrimaryKeyConstraint("model_name", "name"),
    )
    op.create_index("ix_artifacts_blob_key", "artifacts", ["blob_key"])
    op.create_index("ix_artifacts_job_id", "artifacts", ["job_id"])
    op.create_table(
        "site_work",
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("model_name", sa.String(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("order", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("inputs", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("answered", sa.Boolean(), nullable=False),
        sa.Column("reply", sa.JSON(none_as_null=True)),
        sa.Column("tensors_key", sa.String()),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"]),
        sa.ForeignKeyConstraint(["model_name"], ["models.name"]),
        sa.ForeignKeyConstraint(["tensors_key"], ["blobs.key"]),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("ix_site_work_job_id", "site_work", ["job_id"])
    op.create_index("ix_site_work_model_name_client", "site_work", ["model_name", "client"])
    op.create_index("ix_site_work_tensors_key", "site_work", ["tensors_key"])
    make_append_only("events")
    make_append_only("event_clients")


def make_append_only(table: str) -> None:
    if op.get_bind().dialect.name == "sqlite":
        for change in ("UPDATE", "DELETE"):
            op.execute(
                f"CREATE TRIGGER {table}_refuse_{change.lower()} BEFORE {change} ON {table} "
                "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END"
            )
    else:
        op.execute(
            "CREATE OR REPLACE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE EXCEPTION 'the audit log is append-only'; END $$"
        )
        op.execute(
            f"CREATE TRIGGER {table}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
            "FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()"
        )
