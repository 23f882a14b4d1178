"""Storing and finding checkpoints."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.models import CheckpointKind
from fedforget.protocol.spec import Manifest
from fedforget_server import log
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import GoneError, NotFoundError
from fedforget_server.core.storage.blobs import Blob, keep
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.core.storage.weights import WeightsFile, write_as_registered
from fedforget_server.registry import exclusions
from fedforget_server.registry.models import get_model, head_id
from fedforget_server.registry.provenance import Step
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Model


def get_checkpoint(db: Session, checkpoint_id: str, model_name: str | None = None) -> Checkpoint:
    checkpoint = db.scalar(select(Checkpoint).filter_by(id=checkpoint_id))
    if checkpoint is None or model_name not in {None, checkpoint.model_name}:
        of_model = f' of model "{model_name}"' if model_name else ""
        raise NotFoundError(
            "unknown-checkpoint", f'There is no checkpoint "{checkpoint_id}"{of_model}.'
        )
    return checkpoint


def get_head(db: Session, model: Model) -> Checkpoint:
    return get_checkpoint(db, head_id(model))


def file_of(checkpoint: Checkpoint) -> Blob:
    if checkpoint.blob is None:
        raise GoneError("purged", f"Checkpoint {checkpoint.id} was destroyed by a purge.")
    return checkpoint.blob


def add(db: Session, kind: CheckpointKind, blob: Blob, step: Step, **lineage: Any) -> Checkpoint:
    checkpoint = Checkpoint(
        model_name=blob.model_name,
        kind=kind,
        blob=keep(db, blob),
        sha256=blob.sha256,
        size=blob.size,
        step=step.stored,
        **lineage,
    )
    db.add(checkpoint)
    db.flush()
    return checkpoint


def as_registered(upload: Upload, manifest: Manifest, subject: str) -> Hashed:
    """Check uploaded weights, and give them the model's own names and types."""
    weights = WeightsFile(upload.path, manifest, subject)
    weights.check_values()
    if weights.is_as_registered:
        return upload
    return write_as_registered(weights.chunks, manifest, upload.space.new_file())


def accept_upload(
    backend: Backend, model: Model, upload: Upload, caller: Caller, key: str | None
) -> Checkpoint:
    subject = f'Checkpoint of model "{model.name}"'
    blob = upload.space.stage(as_registered(upload, model.spec.manifest, subject))
    attempt = IdempotentCall(caller.id, key, f"{model.name} {upload.sha256}")
    with backend.write() as db:
        if made := attempt.made_before(db):
            return get_checkpoint(db, made)
        model = get_model(db, model.name)
        exclusions.check_no_purge_is_unfinished(db, model.name)
        checkpoint = add(db, "uploaded" if model.head_checkpoint_id else "registered", blob, Step())
        if checkpoint.kind == "registered":
            model.head_checkpoint_id = checkpoint.id
            checkpoint.fingerprint, model.fingerprint = model.fingerprint, None
        attempt.remember(db, checkpoint.id)
        log.record(
            db,
            caller.id,
            "checkpoint.uploaded",
            model=model.name,
            checkpoint=checkpoint.id,
            sha256=checkpoint.sha256,
        )
        return checkpoint


def record_download(
    db: Session, checkpoint: Checkpoint, caller: Caller, request_id: str | None = None
) -> Blob:
    """The log says who has a copy, before any of it is sent."""
    caller.check_model(checkpoint.model_name)
    blob = file_of(checkpoint)
    log.record(
        db,
        caller.id,
        "checkpoint.downloaded",
        model=checkpoint.model_name,
        request=request_id,
        checkpoint=checkpoint.id,
    )
    return blob
