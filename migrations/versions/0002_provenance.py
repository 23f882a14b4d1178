"""Provenance and exclusions become rows, and users' words move to the object store.

What the first format did not record is taken at its worst. Its results count as edits of the
checkpoint that they replaced, so none serves as a clean start.
"""

import hashlib
import hmac
import json
import secrets
from collections import defaultdict
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"

JSON = sa.JSON(none_as_null=True)
ANYONE = "/"


def upgrade() -> None:
    _add_to_the_schema()
    metadata = sa.MetaData()
    metadata.reflect(op.get_bind())
    tables = metadata.tables
    _move_words(tables)
    exclusions = _make_exclusions(tables)
    _record_steps(tables, exclusions)
    _carry_acknowledgements(tables, exclusions)
    _withdraw_orders(tables)
    _remake_artifacts(tables)
    # Dropping a table removes its files, old row versions included, whatever snapshots are open.
    op.drop_table("request_secrets")
    op.drop_table("event_notes")
    for table, column in [
        ("unlearn_requests", "record_hashes"),
        ("unlearn_requests", "readmitted"),
        ("jobs", "uninvolved"),
        ("clients", "acknowledged_exclusions"),
    ]:
        op.drop_column(table, column)


def _add_to_the_schema() -> None:
    op.create_table(
        "exclusions",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("model_name", sa.String(), sa.ForeignKey("models.name"), nullable=False),
        sa.Column("request_id", sa.String(), nullable=False),
        sa.Column("since", sa.DateTime(), nullable=False),
        sa.Column("client", sa.String()),
        sa.Column("records", JSON),
        sa.Column("classes", JSON, nullable=False),
        sa.Column("holds_training", sa.Boolean(), nullable=False),
        sa.Column("lifted", sa.String()),
        sa.Column("promoted_checkpoint_id", sa.String(), sa.ForeignKey("checkpoints.id")),
        sa.Column("purge", sa.String()),
    )
    op.create_table(
        "notes",
        sa.Column("seq", sa.Integer(), sa.ForeignKey("events.seq"), primary_key=True),
        sa.Column("blob_key", sa.String(), sa.ForeignKey("blobs.key"), nullable=False),
    )
    for table, column, kind, default in [
        ("models", "data_free", JSON, "[]"),
        ("models", "ways_back", JSON, "[]"),
        ("models", "watched_checkpoint_id", sa.String(), None),
        ("clients", "acknowledged", JSON, "[]"),
        ("clients", "first_rows", sa.String(), None),
        ("clients", "trained_first_rows", sa.String(), None),
        ("checkpoints", "step", JSON, "{}"),
        ("jobs", "audited", JSON, "[]"),
        ("jobs", "unmatched", JSON, "[]"),
        ("jobs", "copies", JSON, "[]"),
        ("unlearn_requests", "report", JSON, None),
        ("unlearn_requests", "signs", JSON, None),
        ("unlearn_requests", "relearned_at", sa.DateTime(), None),
        ("site_work", "created_at", sa.DateTime(), "2000-01-01 00:00:00"),
    ]:
        op.add_column(table, sa.Column(column, kind, nullable=not default, server_default=default))
    notes = ["scope_key", "reason_key", "extension_key"]
    for column in notes:  # SQLite takes a new foreign key only in this form
        op.execute(
            f"ALTER TABLE unlearn_requests ADD COLUMN {column} VARCHAR "
            f"CONSTRAINT fk_unlearn_requests_{column} REFERENCES blobs (key)"
        )
    for table, column in [
        ("exclusions", "model_name"),
        ("exclusions", "request_id"),
        ("notes", "blob_key"),
        *(("unlearn_requests", column) for column in notes),
    ]:
        op.create_index(f"ix_{table}_{column}", table, [column])


def _rows(query):
    return op.get_bind().execute(query).all()


def _update(table, key, value, **changes) -> None:
    op.get_bind().execute(table.update().where(table.c[key] == value).values(changes))


def _move_words(tables) -> None:
    requests, events, old = tables["unlearn_requests"], tables["events"], tables["event_notes"]
    jobs, connection = tables["jobs"], op.get_bind()

    def store(model_name, value, salt=None):
        if value is None:
            return None
        content = json.dumps({"salt": salt or secrets.token_hex(16), "value": value}).encode()
        key = f"obj_{secrets.token_hex(12)}"
        context.config.attributes["put_object"](key, content)
        row = {"key": key, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        connection.execute(tables["blobs"].insert().values(model_name=model_name, **row))
        return key

    for note in _rows(sa.select(old, events.c.model).join_from(old, events)):
        key = store(note.model, note.text, note.salt)
        connection.execute(tables["notes"].insert().values(seq=note.seq, blob_key=key))
    words, models = tables["request_secrets"], tables["models"]
    of_requests = sa.select(words, requests.c.model_name, requests.c.job_id, models.c.id_key)
    for row in _rows(of_requests.select_from(words.join(requests).join(models))):
        _update(
            requests,
            "id",
            row.request_id,
            scope_key=store(row.model_name, row.scope, row.salt),
            reason_key=store(row.model_name, row.reason),
            extension_key=store(row.model_name, row.extension_reason),
        )
        key = bytes.fromhex(row.id_key)
        names = [hmac.digest(key, i.encode(), "sha256")[:16].hex() for i in row.unmatched_ids or ()]
        _update(jobs, "id", row.job_id, unmatched=names)


def _make_exclusions(tables):
    """By request."""
    requests, exclusions = tables["unlearn_requests"], tables["exclusions"]
    for request in _rows(sa.select(requests).order_by(requests.c.position)):
        has_ids = request.granularity == "instance"
        for client in request.clients or [None]:
            readmitted = "readmitted" if client in request.readmitted else None
            row = exclusions.insert().values(
                model_name=request.model_name,
                request_id=request.id,
                since=request.created_at,
                client=client,
                records=dict.fromkeys(request.record_hashes) if has_ids else sa.null(),
                classes=request.classes,
                holds_training=request.hold_training,
                lifted="cancelled" if request.cancelled else readmitted,
                promoted_checkpoint_id=request.promoted_checkpoint_id,
                purge="done" if request.purged_at else "begun" if request.purge_record else None,
            )
            op.get_bind().execute(row)
    by_request = defaultdict(list)
    for row in _rows(sa.select(exclusions).order_by(exclusions.c.id)):
        by_request[row.request_id].append(row)
    return by_request


def _standing_at_each_job(events):
    """The requests that stood as each job last started, from the log."""
    standing, by_job = defaultdict(set), {}
    actions = ["request.accepted", "request.retried", "request.cancelled", "job.started"]
    for event in _rows(
        sa.select(events).where(events.c.action.in_(actions)).order_by(events.c.seq)
    ):
        if event.action == "job.started":
            by_job[event.details["job"]] = set(standing[event.model])
        elif event.action == "request.cancelled":
            standing[event.model].discard(event.request)
        else:
            standing[event.model].add(event.request)
    return by_job


def _record_steps(tables, exclusions) -> None:
    checkpoints, jobs = tables["checkpoints"], tables["jobs"]
    clients = {past.result_id: past.clients for past in _rows(sa.select(tables["rounds"]))}
    job_of = dict(_rows(sa.select(jobs.c.checkpoint_id, jobs.c.id)))
    standing = _standing_at_each_job(tables["events"])
    columns = [checkpoints.c[name] for name in ("id", "kind", "parent_id", "forgets")]
    every = {row.id: row for row in _rows(sa.select(*columns))}

    def ids(requests):
        return sorted(row.id for request in requests for row in exclusions[request])

    for row in every.values():
        step = {"sources": [row.parent_id]}
        if row.kind == "round":
            step["clients"] = clients[row.id] or [ANYONE]
        elif row.kind == "unlearned":
            job, before = job_of[row.id], every[row.parent_id].forgets
            audited = [request for request in row.forgets if request not in before]
            _update(jobs, "id", job, audited=audited)
            # Whatever made it, it may have been trained on anything that its job did not remove.
            step |= {"clients": [ANYONE], "withheld": ids(before), "edited": ids(audited)}
            step["left_out"] = ids({*audited, *standing.get(job, ())})
        else:
            continue
        _update(checkpoints, "id", row.id, step=step)


def _carry_acknowledgements(tables, exclusions) -> None:
    """A digest of the list that the site had. It counts if that is still the list."""
    clients = tables["clients"]
    for client in _rows(sa.select(clients).where(clients.c.acknowledged_exclusions.is_not(None))):
        own = [
            row
            for rows in exclusions.values()
            for row in rows
            if row.model_name == client.model_name
            and row.client in {None, client.name}
            and not row.lifted
        ]
        selection = [
            any(row.client and row.records is None for row in own),
            sorted({name for row in own for name in row.records or ()}),
            sorted({label for row in own for label in row.classes}),
        ]
        digest = hashlib.sha256(json.dumps(selection, separators=(",", ":")).encode()).hexdigest()
        if digest == client.acknowledged_exclusions:
            _update(clients, "position", client.position, acknowledged=sorted(r.id for r in own))


def _withdraw_orders(tables) -> None:
    """They are in the old form. Their job starts again when its lease runs out."""
    work, blobs = tables["site_work"], tables["blobs"]
    replies = blobs.update().where(blobs.c.key.in_(sa.select(work.c.tensors_key)))
    op.get_bind().execute(replies.values(expires_at=datetime(2000, 1, 1, tzinfo=UTC)))
    op.get_bind().execute(work.delete())


def _remake_artifacts(tables) -> None:
    """Each may hold anything, so none is reused, and the next purge destroys it."""
    rows = _rows(sa.select(tables["artifacts"]))
    op.drop_table("artifacts")
    artifacts = op.create_table(
        "artifacts",
        sa.Column("model_name", sa.String(), sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("step", JSON, nullable=False),
        sa.Column("job_id", sa.String(), sa.ForeignKey("jobs.id")),
        sa.Column("blob_key", sa.String(), sa.ForeignKey("blobs.key"), nullable=False),
    )
    for column in ("job_id", "blob_key"):
        op.create_index(f"ix_artifacts_{column}", "artifacts", [column])
    kept = ("model_name", "name", "kind", "job_id", "blob_key")
    step = {"clients": [ANYONE]}
    op.bulk_insert(artifacts, [{k: row._mapping[k] for k in kept} | {"step": step} for row in rows])
