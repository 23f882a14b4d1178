"""A purge, in three steps that can each be run again.

1. Write the files that replace others: totals without the holders, data sets without the records.
2. In one transaction, switch to those and let go of everything else.
3. Delete the objects. Only when all are gone is the receipt signed.
"""

from dataclasses import dataclass, field

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.api.requests import Purge, StoredItems
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError, UnavailableError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace, discard, keep
from fedforget_server.erasures import inventory as inventories
from fedforget_server.erasures.inventory import Inventory
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.tables.jobs import LEASED, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.log.tables import Event, EventNote
from fedforget_server.registry import history, sums
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.models import get_model
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.models import Model


@dataclass
class Replacements:
    totals: dict[int, tuple[Blob | None, int]] = field(default_factory=dict)  # and their updates
    datasets: dict[str, tuple[Blob | None, int]] = field(default_factory=dict)  # and their records
    removed: StoredItems = field(
        default_factory=lambda: StoredItems(kind="hosted records", count=0, bytes=0)
    )


def purge(backend: Backend, request_id: str, actor: str, *, dry_run: bool) -> Purge:
    with backend.read() as db:
        request = get_request(db, request_id)
    if request.purge_record is None:
        with backend.blobs.workspace(request.model_name) as space:
            preview = _let_go(backend, space, request_id, actor, dry_run)
        if dry_run:
            return preview
    elif dry_run or request.purged_at:
        return Purge.model_validate({**request.purge_record, "dry_run": dry_run})
    backend.blobs.sweep()
    backend.blobs.clear_abandoned_scratch()
    if not backend.database.drop_erased_pages():
        raise UnavailableError("busy", "The database was too busy to finish. Purge again.")
    with backend.write() as db:
        request = get_request(db, request_id)
        if request.purged_at is None:
            _sign_receipt(db, backend, request, actor)
        return Purge.model_validate(request.purge_record)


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
            "job-running", f"Request {job.request_id} is using the model. Purge when it has ended."
        )


def _version(inventory: Inventory) -> object:
    totals = {stretch.id: stretch.totals_key for stretch in inventory.live_stretches}
    return totals, {dataset.name: dataset.blob_key for dataset in inventory.datasets}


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
            return inventories.describe(db, seen, request, replacements.removed, dry_run)
        kept_sums = {
            stretch.id: [
                row
                for client, row in history.client_sums(db, stretch.id).items()
                if client not in seen.holders
            ]
            for stretch in seen.live_stretches
        }
    for stretch_id, rows in kept_sums.items():
        totals = sums.zeros(model.spec.manifest)
        for row in rows:
            sums.add_stored(space, row.blob, totals)
        blob = space.stage(tensor_files.write(totals, space.new_file())) if rows else None
        replacements.totals[stretch_id] = blob, sum(row.rounds for row in rows)
    with backend.write() as db:
        request = get_request(db, request_id)
        _check_allowed(db, request)
        inventory = inventories.take(db, model, request)
        if request.purge_record or _version(inventory) != _version(seen):
            raise ConflictError("model-changed", "The model changed meanwhile. Purge again.")
        record = inventories.describe(db, inventory, request, replacements.removed, dry_run)
        request.purge_record = record.model_dump(mode="json")
        _switch(db, inventory, replacements)
        # Files that a crashed process staged could be anything.
        unclaimed = select(Blob).filter_by(model_name=model.name).where(Blob.expires_at > now())
        discard(*db.scalars(unclaimed))
        _erase_words(db, request)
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
    for dataset in inventory.datasets:
        with space.open(dataset.blob) as path:
            file = RecordsFile(path)
            stays = ~file.selected(request.scope.at(dataset.name), model.id_key)
            left = int(stays.sum())
            if left == len(file):
                continue
            replacements.removed.count += len(file) - left
            replacements.removed.bytes += dataset.blob.size * (len(file) - left) // len(file)
            rewrite = left and not dry_run
            blob = space.stage(file.write_rows(stays, space.new_file())) if rewrite else None
            replacements.datasets[dataset.name] = blob, left


def _switch(db: Session, inventory: Inventory, replacements: Replacements) -> None:
    for checkpoint in inventory.checkpoints:
        discard(checkpoint.blob)
        checkpoint.blob = checkpoint.fingerprint = None
    history.drop_deltas(inventory.updates)
    for artifact in inventory.artifacts:
        discard(artifact.blob)
        db.delete(artifact)
    for dataset in inventory.datasets:
        if dataset.name in replacements.datasets:
            discard(dataset.blob)
            blob, dataset.records = replacements.datasets[dataset.name]
            if blob:
                dataset.blob = keep(db, blob)
            else:
                db.delete(dataset)
    stretches = inventory.dead_stretches + inventory.live_stretches
    released = [*(row.blob for row in inventory.sums), *(stretch.totals for stretch in stretches)]
    for row in inventory.sums:
        db.delete(row)
    for stretch in stretches:
        blob, stretch.updates = replacements.totals.get(stretch.id, (None, 0))
        stretch.totals = keep(db, blob) if blob else None
    history.release(db, released)


def _erase_words(db: Session, request: UnlearnRequest) -> None:
    """Also those of withdrawn or promoted requests for the very same data."""
    same = select(UnlearnRequest).filter_by(
        model_name=request.model_name, scope_digest=request.scope_digest
    )
    for each in db.scalars(same):
        if each.promoted_at or each.cancelled:
            each.secrets = None
            events = select(Event.seq).filter_by(request=each.id)
            db.execute(delete(EventNote).where(EventNote.seq.in_(events)))


def _sign_receipt(db: Session, backend: Backend, request: UnlearnRequest, actor: str) -> None:
    assert request.purge_record
    assert request.promoted_at
    request.purged_at = now()
    record_event(db, actor, "request.purged", request)
    seq, last_hash = log.head(db)
    claims = {
        "request": request.id,
        "model": request.model_name,
        "scope_commitment": request.scope_commitment,
        "received_on": request.received_on.isoformat(),
        "due_on": request.due_on.isoformat(),
        "promoted_at": log.timestamp(request.promoted_at),
        "purged_at": log.timestamp(request.purged_at),
        **{name: request.purge_record[name] for name in ("destroyed", "remains", "recipients")},
        "log": {"seq": seq, "hash": last_hash},
    }
    promoted = get_checkpoint(db, request.promoted_checkpoint_id or "")
    receipt = statements.Statement(statements.RECEIPT, promoted.id, promoted.sha256, claims)
    request.receipt = statements.sign(receipt, keys.current(db, backend.settings))
