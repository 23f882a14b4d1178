"""Registering and finding models."""

from dataclasses import asdict, replace

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.models import DeclarationsIn, ModelIn, recipe_fault
from fedforget_server import log
from fedforget_server.access.callers import Caller
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import ConflictError, InvalidError, NotFoundError
from fedforget_server.registry.tables.models import SPEC, Model


def get_model(db: Session, name: str, caller: Caller | None = None) -> Model:
    if caller:
        caller.check_model(name)
    model = db.scalar(select(Model).filter_by(name=name))
    if model is None:
        raise NotFoundError("unknown-model", f'There is no model "{name}". Register it first.')
    return model


def visible_to(caller: Caller) -> Select[Model]:
    query = select(Model)
    return query if caller.models is None else query.where(Model.name.in_(caller.models))


def head_id(model: Model) -> str:
    if model.head_checkpoint_id is None:
        raise ConflictError(
            "no-weights",
            f'Model "{model.name}" has no weights yet. '
            f"POST its initial ones to /models/{model.name}/checkpoints.",
        )
    return model.head_checkpoint_id


def register(db: Session, body: ModelIn, caller: Caller, key: str | None) -> Model:
    """A model is complete once it has weights. Until then, registering again replaces it."""
    caller.check_model(body.name)
    attempt = IdempotentCall(caller.id, key, body.model_dump_json())
    if made := attempt.made_before(db):
        return get_model(db, made)
    model = db.scalar(select(Model).filter_by(name=body.name)) or Model(name=body.name)
    if model.head_checkpoint_id is not None:
        raise ConflictError(
            "model-exists", f'Model "{body.name}" is already registered. Choose another name.'
        )
    model.stored_spec = SPEC.dump_python(body.spec, mode="json")
    model.classes, model.clean_start = body.classes, body.clean_start
    model.data_free, model.fingerprint = body.data_free, body.fingerprint
    model.stored_privacy = None if body.privacy is None else asdict(body.privacy)
    db.add(model)
    attempt.remember(db, model.name)
    log.record(db, caller.id, "model.registered", model=model.name, clean_start=body.clean_start)
    return model


def declare(db: Session, model: Model, body: DeclarationsIn, actor: str) -> None:
    if body.clean_start is not None:
        model.clean_start = body.clean_start
    if body.data_free is not None:
        model.data_free = body.data_free
    if body.privacy is not None:
        model.stored_privacy = asdict(body.privacy)
    if body.training is not None:
        model.spec = replace(model.spec, training=body.training)
        if fault := recipe_fault(model.spec):
            raise InvalidError("invalid-input", f"training: {fault}.")
        model.stored_spec = SPEC.dump_python(model.spec, mode="json")
    log.record(
        db,
        actor,
        "model.declared",
        model=model.name,
        clean_start=model.clean_start,
        data_free_sha256=json_sha256(model.data_free),
        privacy=model.stored_privacy,
        training_sha256=json_sha256(model.stored_spec["training"]),
    )
