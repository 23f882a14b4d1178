from fastapi import APIRouter, Response
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.protocol.api.common import ModelName, Page
from fedforget.protocol.api.models import (
    DeclarationsIn,
    ModelIn,
    ModelOut,
    ModelSummary,
    RetentionIn,
    ScheduleIn,
)
from fedforget_server.access.callers import Operator, Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.idempotency import IdempotencyKey
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import lifecycle, schedules
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import exclusions, history, models
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import Round

router = APIRouter(prefix="/models", tags=["models"])


def present(db: Session, model: Model) -> ModelOut:
    rounds = select(func.count()).select_from(Round).filter_by(model_name=model.name)
    stored = select(func.sum(Blob.size)).filter_by(model_name=model.name)
    promoted = select(UnlearnRequest.id, UnlearnRequest.relearned_at).filter_by(
        model_name=model.name
    )
    promoted = promoted.where(UnlearnRequest.promoted_at.is_not(None))
    erasures = db.execute(promoted.order_by(UnlearnRequest.position)).all()
    return ModelOut(
        name=model.name,
        head_checkpoint_id=model.head_checkpoint_id,
        created_at=model.created_at,
        spec=model.spec,
        classes=model.classes,
        clean_start=model.clean_start,
        data_free=model.data_free,
        privacy=model.privacy,
        open_run=lifecycle.request_waiting_for_a_run(db, model.name),
        keep_deltas=model.keep_deltas,
        run=history.latest_run(db, model.name),
        rounds=db.scalar(rounds.filter_by(set_aside=False)) or 0,
        storage_bytes=db.scalar(stored) or 0,
        erasures=[row.id for row in erasures],
        relearned=[row.id for row in erasures if row.relearned_at],
        excluded_clients=sorted(exclusions.excluded_clients(db, model.name)),
        training_held=bool(exclusions.request_holding_training(db, model.name)),
        schedule=schedules.present(db, model),
        has_open_job=lifecycle.has_open_job(db, model.name),
    )


@router.post("", status_code=201)
def register_model(
    body: ModelIn,
    caller: Operator,
    backend: BackendDep,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> ModelOut:
    """Register a model. The first checkpoint uploaded to it is its initial weights."""
    response.headers["Location"] = f"/models/{body.name}"
    with backend.write() as db:
        return present(db, models.register(db, body, caller, idempotency_key))


@router.get("")
def list_models(caller: Reader, backend: BackendDep, paging: PagingDep) -> Page[ModelSummary]:
    query = models.visible_to(caller)
    with backend.read() as db:
        return paging.page(db, query, Model.position, ModelSummary.model_validate)


@router.get("/{model}")
def get_model(model: ModelName, caller: Reader, backend: BackendDep) -> ModelOut:
    with backend.read() as db:
        return present(db, models.get_model(db, model, caller))


@router.put("/{model}/declarations")
def declare(
    model: ModelName, body: DeclarationsIn, caller: Operator, backend: BackendDep
) -> ModelOut:
    """Say what owes nothing to any client's data, how training is private, or its recipe."""
    with backend.write() as db:
        found = models.get_model(db, model, caller)
        models.declare(db, found, body, caller.id)
        return present(db, found)


@router.put("/{model}/retention")
def set_retention(
    model: ModelName, body: RetentionIn, caller: Operator, backend: BackendDep
) -> ModelOut:
    """Keep raw deltas, or drop them (those stored so far too). No method needs them."""
    with backend.write() as db:
        history.set_retention(db, models.get_model(db, model, caller), body.keep_deltas, caller.id)
    backend.blobs.sweep()
    return get_model(model, caller, backend)


@router.put("/{model}/schedule")
def set_schedule(
    model: ModelName, body: ScheduleIn, caller: Operator, backend: BackendDep
) -> ModelOut:
    """Let requests gather, and run them together: at this interval, or as a deadline needs."""
    with backend.write() as db:
        schedules.change(db, models.get_model(db, model, caller), body.every_seconds, caller.id)
    lifecycle.wake(backend, model)
    return get_model(model, caller, backend)
