from fastapi import APIRouter, Response
from sqlalchemy import select

from fedforget.protocol.api.common import Id, ModelName, Page
from fedforget.protocol.api.models import CheckpointOut
from fedforget_server.access.callers import Operator, Reader
from fedforget_server.backend import BackendDep
from fedforget_server.checkpoints import service
from fedforget_server.checkpoints.tables import Checkpoint
from fedforget_server.idempotency import IdempotencyKey
from fedforget_server.models.service import get_model
from fedforget_server.paging import PagingDep
from fedforget_server.storage.transfers import GIVES_TENSORS, TAKES_TENSORS, TransferDep
from fedforget_server.storage.weights import largest_upload

router = APIRouter(tags=["checkpoints"])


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
        checkpoint = service.accept_upload(backend, found, upload, caller, idempotency_key)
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
        checkpoint = service.get_checkpoint(db, checkpoint_id)
    caller.check_model(checkpoint.model_name)
    return CheckpointOut.model_validate(checkpoint)


@router.get("/checkpoints/{checkpoint_id}/file", **GIVES_TENSORS)
def download_checkpoint(
    checkpoint_id: Id, caller: Operator, backend: BackendDep, transfer: TransferDep
) -> Response:
    with backend.write() as db:
        blob = service.record_download(db, service.get_checkpoint(db, checkpoint_id), caller)
    return transfer.send(blob, checkpoint_id)
