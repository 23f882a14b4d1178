"""Storing and finding checkpoints."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.models import CheckpointKind
from fedforget_server import log
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import ConflictError, GoneError, NotFoundError
from fedforget_server.core.storage.blobs import Blob, keep
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.joined import Joined
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.core.storage.weights import WeightsFile, write_as_registered
from fedforget_server.registry import exclusions, frozen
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


def add(
    db: Session, kind: CheckpointKind, blob: Blob, whole: Joined, step: Step, **lineage: Any
) -> Checkpoint:
    checkpoint = Checkpoint(
        model_name=blob.model_name,
        kind=kind,
        blob=keep(db, blob),
        sha256=whole.sha256,
        size=whole.size,
        step=step.stored,
        **lineage,
    )
    db.add(checkpoint)
    db.flush()
    return checkpoint


def as_registered(upload: Upload, model: Model, subject: str) -> Hashed:
    """Check uploaded weights, and give them the model's own names and types."""
    manifest = model.spec.manifest
    weights = WeightsFile(upload.path, manifest, subject)
    weights.check_values()
    if model.head_checkpoint_id:
        frozen.check_unchanged(upload.space, model, weights, is_delta=False)
    if weights.is_as_registered:
        return upload
    return write_as_registered(weights.chunks, manifest, upload.space.new_file())


def accept_upload(
    backend: Backend, model: Model, upload: Upload, caller: Caller, key: str | None
) -> Checkpoint:
    subject = f'Checkpoint of model "{model.name}"'
    space, spec, once = upload.space, model.stored_spec, None
    stored = as_registered(upload, model, subject)
    if model.spec.stored_once and not model.head_checkpoint_id:
        registered = WeightsFile(upload.path, model.spec.manifest, subject)
        once = model.frozen = space.stage(frozen.write(space, model, registered))
    blob = space.stage(stored)
    whole = frozen.whole(backend.store, model, blob)
    attempt = IdempotentCall(caller.id, key, f"{model.name} {upload.sha256}")
    with backend.write() as db:
        if made := attempt.made_before(db):
            return get_checkpoint(db, made)
        model = get_model(db, model.name)
        exclusions.check_no_purge_is_unfinished(db, model.name)
        if model.stored_spec != spec or (once and model.head_checkpoint_id):
            raise ConflictError(
                "model-changed", "The model was registered meanwhile. Send it again."
            )
        kind: CheckpointKind = "uploaded" if model.head_checkpoint_id else "registered"
        checkpoint = add(db, kind, blob, whole, Step())
        if checkpoint.kind == "registered":
            model.frozen = keep(db, once) if once else None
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
    db: Session,
    checkpoint: Checkpoint,
    caller: Caller,
    request_id: str | None = None,
    *,
    with_frozen: bool,
) -> Joined:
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
    if not with_frozen:
        return Joined.of(blob)
    return frozen.joined(get_model(db, checkpoint.model_name), blob, checkpoint.sha256)
