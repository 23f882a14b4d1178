"""A purge, in three steps that can each be run again.

1. Write the files that replace others: totals without the holders, data sets without the records.
2. In one transaction, switch to those and let go of everything else.
3. Delete the objects. Only when all are gone is the receipt signed.
"""

from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import Purge, StoredItems
from fedforget.protocol.marks import FINGERPRINT
from fedforget.protocol.scope import Selection
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace, discard, keep
from fedforget_server.erasures import inventory as inventories
from fedforget_server.erasures import receipts
from fedforget_server.erasures.inventory import Inventory
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.tables.jobs import LEASED, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import datasets, history, sums
from fedforget_server.registry.models import get_model
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.models import Model


@dataclass
class Replacements:
    totals: dict[int, tuple[Blob | None, int]] = field(default_factory=dict)  # and their updates
    datasets: dict[str, tuple[Blob | None, int]] = field(default_factory=dict)  # by the old key
    removed: dict[str, StoredItems] = field(default_factory=dict)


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
                preview = _let_go(backend, space, request_id, actor, dry_run)
            if dry_run:
                return preview
        backend.blobs.sweep()
        backend.blobs.clear_abandoned_scratch()
        backend.store.check_erasable()  # the bucket may have been locked meanwhile
        return _finish(backend, request_id, actor)


def _finish(backend: Backend, request_id: str, actor: str) -> Purge:
    with backend.write() as db:
        request = get_request(db, request_id)
        if request.purged_at is None:
            request.purged_at = now()
            _mark(request, "done")
            record_event(db, actor, "request.purged", request)
            receipts.sign(backend, db, request)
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


def _version(inventory: Inventory) -> object:
    totals = {segment.id: segment.totals_key for segment in inventory.live_segments}
    return totals, {dataset.blob_key for dataset in inventory.datasets}


def _let_go(
    backend: Backend, space: Workspace, request_id: str, actor: str, dry_run: bool
) -> Purge:
    with backend.read() as db:
        request = get_request(db, request_id)
        _check_allowed(db, request)
        model = get_model(db, request.model_name)
        seen = inventories.take(db, model, request)
        replacements = Replacements()
        _rewrite_datasets(space, model, request, seen, replacements, dry_run)
        if dry_run:
            return receipts.describe(db, seen, request, replacements.removed.values(), dry_run)
        kept_sums = {
            segment.id: [
                row
                for client, row in history.client_sums(db, segment.id).items()
                if client not in seen.holders
            ]
            for segment in seen.live_segments
        }
    for segment_id, rows in kept_sums.items():
        totals = sums.zeros(model.spec.manifest)
        for row in rows:
            sums.add_stored(space, row.blob, totals)
        blob = space.stage(tensor_files.write(totals, space.new_file())) if rows else None
        replacements.totals[segment_id] = blob, sum(row.rounds for row in rows)
    with backend.write() as db:
        request = get_request(db, request_id)
        _check_allowed(db, request)
        inventory = inventories.take(db, model, request)
        if request.purge_record or _version(inventory) != _version(seen):
            raise ConflictError("model-changed", "The model changed meanwhile. Purge again.")
        record = receipts.describe(db, inventory, request, replacements.removed.values(), dry_run)
        request.purge_record = record.model_dump(mode="json")
        _switch(db, inventory, replacements)
        # Files that a crashed process staged could be anything.
        unclaimed = select(Blob).filter_by(model_name=model.name).where(Blob.expires_at > now())
        discard(*db.scalars(unclaimed))
        _erase_words(db, inventory)
        _mark(request, "begun")
        record_event(db, actor, "request.purge-started", request)
        return record


def _rewrite_datasets(
    space: Workspace,
    model: Model,
    request: UnlearnRequest,
    inventory: Inventory,
    replacements: Replacements,
    dry_run: bool,
) -> None:
    scope = request.scope
    marks = (mark for own in scope.records.values() for mark in own if mark.startswith(FINGERPRINT))
    copies = {*inventory.copies, *marks}
    if request.is_for_every_site:  # otherwise the same number may be another person's
        copies.update(name for row in request.exclusions for name in row.records or ())
    has_unseen_sets = any(dataset.role != "client" for dataset in inventory.datasets)
    for dataset in inventory.datasets:
        is_hosted = dataset.role == "client"
        with space.open(dataset.blob) as path:
            file = RecordsFile(path, model.spec)
            index = file.index(model.id_key)
            selection = scope.at(dataset.name) if is_hosted else Selection(marks=frozenset(copies))
            goes = file.selected(selection, index)
            if not (count := int(goes.sum())):
                continue
            if is_hosted and has_unseen_sets:
                copies.update(compress(index.fingerprints, goes))
            kind = "hosted records" if is_hosted else "copies in the hold-out and probes"
            items = replacements.removed.setdefault(kind, StoredItems(kind=kind, count=0, bytes=0))
            items.count += count
            items.bytes += dataset.blob.size * count // len(file)
            rewrite = count < len(file) and not dry_run
            blob = space.stage(file.write_rows(~goes, space.new_file(), index)) if rewrite else None
            replacements.datasets[dataset.blob_key] = blob, len(file) - count


def _switch(db: Session, inventory: Inventory, replacements: Replacements) -> None:
    for checkpoint in inventory.checkpoints:
        discard(checkpoint.blob)
        checkpoint.blob = checkpoint.fingerprint = None
    history.drop_deltas(inventory.updates)
    for artifact in inventory.artifacts:
        discard(artifact.blob)
        db.delete(artifact)
    for dataset in inventory.datasets:
        if dataset.blob_key in replacements.datasets:
            discard(dataset.blob)
            blob, dataset.records = replacements.datasets[dataset.blob_key]
            if blob:
                dataset.blob = keep(db, blob)
            else:
                db.delete(dataset)
    segments = inventory.dead_segments + inventory.live_segments
    released = [*(row.blob for row in inventory.sums), *(segment.totals for segment in segments)]
    for row in inventory.sums:
        db.delete(row)
    for segment in segments:
        blob, segment.updates = replacements.totals.get(segment.id, (None, 0))
        segment.totals = keep(db, blob) if blob else None
    history.release(db, released)


def _erase_words(db: Session, inventory: Inventory) -> None:
    for each in inventory.requests:
        discard(each.scope_note, each.reason_note, each.extension_note)
        each.scope_note = each.reason_note = each.extension_note = None
    for note in inventory.notes:
        discard(note.blob)
        db.delete(note)
