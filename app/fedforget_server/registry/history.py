"""Stretches of running sums, and what has been recorded."""

from collections.abc import Collection

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from fedforget_server import log
from fedforget_server.core.storage.blobs import Blob, discard
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment, Update

FIRST_RUN = "main"


def latest_run(db: Session, model_name: str) -> str:
    runs = select(Round.run).filter_by(model_name=model_name).order_by(Round.position.desc())
    return db.scalar(runs.limit(1)) or FIRST_RUN


def live_rounds(db: Session, model_name: str) -> list[Round]:
    query = select(Round).filter_by(model_name=model_name, set_aside=False)
    return list(db.scalars(query.order_by(Round.position)))


def get_segment(db: Session, stretch_id: int | None) -> SumsSegment | None:
    return db.get(SumsSegment, stretch_id) if stretch_id else None


def client_sums(
    db: Session, stretch_id: int | None, clients: Collection[str] | None = None
) -> dict[str, ClientSums]:
    query = select(ClientSums).filter_by(stretch_id=stretch_id).order_by(ClientSums.client)
    if clients is not None:
        query = query.where(ClientSums.client.in_(clients))
    return {row.client: row for row in db.scalars(query)}


def fork(
    db: Session, model_name: str, parent: SumsSegment | None, without: Collection[str] = ()
) -> SumsSegment:
    """A stretch that carries on from `parent`. Sums that an edit used are left out of it."""
    stretch = SumsSegment(model_name=model_name)
    if parent:
        stretch.totals, stretch.updates = parent.totals, parent.updates
    db.add(stretch)
    db.flush()
    db.add_all(
        ClientSums(stretch_id=stretch.id, client=client, blob=row.blob, rounds=row.rounds)
        for client, row in client_sums(db, parent.id if parent else None).items()
        if client not in without
    )
    return stretch


def release(db: Session, blobs: Collection[Blob | None]) -> None:
    """Discard those of these files that no stretch uses any more."""
    for blob in filter(None, blobs):
        as_sums = exists().where(ClientSums.blob_key == blob.key)
        as_totals = exists().where(SumsSegment.totals_key == blob.key)
        if not db.scalar(select(as_sums | as_totals)):
            discard(blob)


def drop_deltas(updates: Collection[Update]) -> None:
    for update in updates:
        discard(update.blob)
        update.blob = None


def set_retention(db: Session, model: Model, keep_deltas: bool, actor: str) -> None:
    model.keep_deltas = keep_deltas
    if not keep_deltas:
        folded = select(Update).filter_by(model_name=model.name, committed=True)
        drop_deltas(db.scalars(folded.where(Update.blob_key.is_not(None))).all())
    log.record(db, actor, "model.retention-set", model=model.name, keep_deltas=keep_deltas)
