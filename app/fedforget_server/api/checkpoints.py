from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import select

from fedforget.protocol.api.common import Id, ModelName, Page
from fedforget.protocol.api.models import CheckpointOut
from fedforget_server.access.callers import Operator, Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.idempotency import IdempotencyKey
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.storage.transfers import GIVES_TENSORS, TAKES_TENSORS, TransferDep
from fedforget_server.core.storage.weights import largest_upload
from fedforget_server.registry import checkpoints
from fedforget_server.registry.frozen import file_of as frozen_file_of
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint

router = APIRouter(tags=["checkpoints"])

WithFrozen = Annotated[bool, Query(description="False leaves out frozen and personal tensors.")]


@router.post("/models/{model}/checkpoints", status_code=201, **TAKES_TENSORS)
def upload_checkpoint(
    model: ModelName,
    caller: Operator,
    backend: BackendDep,
    transfer: TransferDep,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> CheckpointOut:
    """Store weights. A model's first upload is its initial head; no later one moves the head."""
    with backend.read() as db:
        found = get_model(db, model, caller)
    with transfer.receive(model, largest_upload(found.spec.manifest)) as upload:
        checkpoint = checkpoints.accept_upload(backend, found, upload, caller, idempotency_key)
    response.headers["Location"] = f"/checkpoints/{checkpoint.id}"
    return CheckpointOut.model_validate(checkpoint)


@router.get("/models/{model}/checkpoints")
def list_checkpoints(
    model: ModelName, caller: Reader, backend: BackendDep, paging: PagingDep
) -> Page[CheckpointOut]:
    with backend.read() as db:
        query = select(Checkpoint).filter_by(model_name=get_model(db, model, caller).name)
        return paging.page(db, query, Checkpoint.position, CheckpointOut.model_validate)


@router.get("/checkpoints/{checkpoint_id}")
def get_checkpoint(checkpoint_id: Id, caller: Reader, backend: BackendDep) -> CheckpointOut:
    with backend.read() as db:
        checkpoint = checkpoints.get_checkpoint(db, checkpoint_id)
    caller.check_model(checkpoint.model_name)
    return CheckpointOut.model_validate(checkpoint)


@router.get("/checkpoints/{checkpoint_id}/file", **GIVES_TENSORS)
def download_checkpoint(
    checkpoint_id: Id,
    caller: Operator,
    backend: BackendDep,
    transfer: TransferDep,
    frozen: WithFrozen = True,
) -> Response:
    with backend.read() as db:
        model_name = checkpoints.get_checkpoint(db, checkpoint_id).model_name
    with backend.write(model_name) as db:
        checkpoint = checkpoints.get_checkpoint(db, checkpoint_id)
        file = checkpoints.record_download(db, checkpoint, caller, with_frozen=frozen)
    return transfer.send(file, checkpoint_id)


@router.get("/models/{model}/frozen", **GIVES_TENSORS)
def download_frozen(
    model: ModelName, caller: Operator, backend: BackendDep, transfer: TransferDep
) -> Response:
    """The frozen tensors, and the personal ones as they were registered."""
    with backend.read() as db:
        return transfer.send(frozen_file_of(get_model(db, model, caller)), "frozen")
