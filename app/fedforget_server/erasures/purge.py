"""The purge of a batch, in three steps that can each be run again.

1. Write the files that replace others: totals without the holders, data sets without the records.
2. In one transaction, switch to those and let go of everything else.
3. Delete the objects. Only when all are gone are the receipts signed.
"""

from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import Purge
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace, discard, keep
from fedforget_server.erasures import hosted_records, receipts
from fedforget_server.erasures.inventory import Stock
from fedforget_server.erasures.lookup import (
    WITH_EXCLUSIONS,
    batch_of,
    get_request,
    record_events,
    writing,
)
from fedforget_server.erasures.tables.jobs import LEASED, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import datasets, history, sums
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.models import Model

Totals = dict[int, tuple[Blob | None, int]]  # by segment, with their number of updates


def purge(backend: Backend, request_id: str, actor: str, *, dry_run: bool) -> Purge:
    with backend.read() as db:
        request = get_request(db, request_id)
        model = get_model(db, request.model_name)
    if request.purge_record and (dry_run or request.purged_at):
        return Purge.model_validate({**request.purge_record, "dry_run": dry_run})
    backend.store.check_erasable()
    with backend.reserve.lent():
        if request.purge_record is None:
            datasets.bind_exclusions(backend, model)
            with backend.blobs.workspace(request.model_name) as space:
                preview = _let_go(backend, space, model, request_id, actor, dry_run)
            if preview:
                return preview
        backend.blobs.sweep()
        backend.blobs.clear_abandoned_scratch()
        backend.store.check_erasable()  # the bucket may have been locked meanwhile
        return _finish(backend, request_id, actor)


def _batch(db: Session, request: UnlearnRequest) -> list[UnlearnRequest]:
    """Those that one job audited and one promotion carried out. They are purged together."""
    mates = batch_of(db, request.job, WITH_EXCLUSIONS)
    return [
        each
        for each in mates
        if (each.promoted_at, each.purged_at) == (request.promoted_at, request.purged_at)
    ]


def _finish(backend: Backend, request_id: str, actor: str) -> Purge:
    with writing(backend, request_id) as (db, request):
        moment = now()
        if request.purged_at is None:
            begun = [each for each in _batch(db, request) if each.purge_record]
            for each in begun:
                each.purged_at = moment
                _mark(each, "done")
            record_events(db, actor, "request.purged", begun)
            receipts.sign(backend, db, begun)
        return Purge.model_validate(request.purge_record)


def _mark(request: UnlearnRequest, state: Literal["begun", "done"]) -> None:
    for exclusion in request.exclusions:
        exclusion.purge = state


def _check_allowed(db: Session, request: UnlearnRequest) -> None:
    if request.promoted_at is None:
        raise ConflictError("not-promoted", f"Promote request {request.id} before purging it.")
    # Old checkpoints and totals are shared, so any purge would destroy some of what is held.
    held = select(UnlearnRequest.id).filter_by(model_name=request.model_name, legal_hold=True)
    if held_id := db.scalar(held):
        raise ConflictError("legal-hold", f"Request {held_id} is under a legal hold.")
    running = select(Job).filter_by(model_name=request.model_name).where(Job.state.in_(LEASED))
    if job := db.scalar(running):
        raise ConflictError(
            "job-running", f"{job.label} is using the model. Purge when it has ended."
        )


def _version(stock: Stock) -> object:
    totals = {segment.id: segment.totals_key for segment in stock.whole.live_segments}
    return totals, {dataset.blob_key for dataset in stock.datasets}


def _let_go(
    backend: Backend, space: Workspace, model: Model, request_id: str, actor: str, dry_run: bool
) -> Purge | None:
    """A dry run stops at its preview."""
    with backend.read() as db:
        _check_allowed(db, request := get_request(db, request_id))
        batch = _batch(db, request)
        seen = Stock(db, get_model(db, model.name), batch)
        records = hosted_records.rewrite(
            space, model, batch, seen.datasets, seen.copies(), dry_run=dry_run
        )
        if dry_run:
            return receipts.Describer(db, seen, batch, records).purge_of(request, dry_run=True)
        kept_sums = {
            segment.id: [
                row
                for client, row in history.client_sums(db, segment.id).items()
                if client not in seen.whole.holders
            ]
            for segment in seen.whole.live_segments
        }
    totals: Totals = {}
    for segment_id, rows in kept_sums.items():
        arrays = sums.zeros(model.spec.manifest)
        for row in rows:
            sums.add_stored(space, row.blob, arrays)
        blob = space.stage(tensor_files.write(arrays, space.new_file())) if rows else None
        totals[segment_id] = blob, sum(row.rounds for row in rows)
    with backend.write(model.name) as db:
        _check_allowed(db, request := get_request(db, request_id))
        batch = _batch(db, request)
        stock = Stock(db, get_model(db, model.name), batch)
        if request.purge_record or _version(stock) != _version(seen):
            raise ConflictError("model-changed", "The model changed meanwhile. Purge again.")
        describer = receipts.Describer(db, stock, batch, records)
        for each in batch:
            each.purge_record = describer.purge_of(each, dry_run=False).model_dump(mode="json")
            _mark(each, "begun")
            db.flush()  # or Postgres would end a transaction that said nothing for so long
        _switch(db, stock, records, totals)
        # Files that a crashed process staged could be anything.
        unclaimed = select(Blob).filter_by(model_name=model.name).where(Blob.expires_at > now())
        discard(*db.scalars(unclaimed))
        _erase_words(db, stock, batch)
        record_events(db, actor, "request.purge-started", batch)
    return None


def _switch(db: Session, stock: Stock, records: hosted_records.Rewritten, totals: Totals) -> None:
    inventory = stock.whole
    for checkpoint in inventory.checkpoints:
        discard(checkpoint.blob)
        checkpoint.blob = checkpoint.fingerprint = None
    history.drop_deltas(inventory.updates)
    for artifact in inventory.artifacts:
        discard(artifact.blob)
        db.delete(artifact)
    for dataset in stock.datasets:
        if dataset.blob_key in records.datasets:
            discard(dataset.blob)
            blob, dataset.records = records.datasets[dataset.blob_key]
            if blob:
                dataset.blob = keep(db, blob)
            else:
                db.delete(dataset)
    segments = inventory.dead_segments + inventory.live_segments
    released = [*(row.blob for row in inventory.sums), *(segment.totals for segment in segments)]
    for row in inventory.sums:
        db.delete(row)
    for segment in segments:
        blob, segment.updates = totals.get(segment.id, (None, 0))
        segment.totals = keep(db, blob) if blob else None
    history.release(db, released)


def _erase_words(db: Session, stock: Stock, batch: list[UnlearnRequest]) -> None:
    for each in stock.whole.requests:
        discard(each.scope_note, each.reason_note, each.extension_note)
        each.scope_note = each.reason_note = each.extension_note = None
    for note in stock.notes({client for each in batch for client in each.scope.clients}):
        discard(note.blob)
        db.delete(note)
