"""The calls by which the operator's own pipeline retrains for a request."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Response

from fedforget.protocol.api.common import LARGEST_INTEGER, Id
from fedforget.protocol.api.pipeline import FinishIn, RunOut, RunRoundIn
from fedforget_server.access.callers import Caller, Operator, Reader
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.polling import Wait, poll
from fedforget_server.core.storage.transfers import GIVES_TENSORS, TAKES_TENSORS, TransferDep
from fedforget_server.core.storage.weights import largest_upload
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.lookup import get_request, writing
from fedforget_server.erasures.pipeline import rounds, runs
from fedforget_server.registry.models import get_model

router = APIRouter(prefix="/unlearn-requests/{request_id}/run", tags=["pipeline"])

Number = Annotated[int, Path(ge=1, le=LARGEST_INTEGER)]


def _show(backend: Backend, request_id: str, caller: Caller) -> RunOut | None:
    with backend.read() as db:
        request = get_request(db, request_id, caller)
        run = runs.find(db, request)
        return runs.present(db, request, run) if run else None


@router.get("")
async def get_run(
    request_id: Id, caller: Reader, backend: BackendDep, wait: Wait = 0
) -> RunOut | None:
    """Null until a worker has settled where the run starts."""
    look = partial(_show, backend, request_id, caller)
    return await poll(backend, request_id, look, lambda run: run is not None, wait)


@router.get("/weights", **GIVES_TENSORS)
def download_run_weights(
    request_id: Id, caller: Operator, backend: BackendDep, transfer: TransferDep
) -> Response:
    """Where to go on from: the start, or the latest round's result. It has no frozen tensor."""
    with backend.read() as db:
        request = get_request(db, request_id, caller)
        runs.require_open(db, request)
        latest = runs.weights(db, request.job, "latest")
    assert latest
    return transfer.send(latest.blob, "run")


@router.put("/result", status_code=204, **TAKES_TENSORS)
def upload_run_result(
    request_id: Id, caller: Operator, backend: BackendDep, transfer: TransferDep
) -> None:
    """Stage the next round's aggregated weights."""
    with backend.read() as db:
        request = get_request(db, request_id, caller)
        runs.require_open(db, request)
        model = get_model(db, request.model_name)
    with transfer.receive(model.name, largest_upload(model.spec.manifest)) as upload:
        rounds.stage_result(backend, model, request_id, upload)


@router.put("/rounds/{number}")
def commit_run_round(
    request_id: Id, number: Number, body: RunRoundIn, caller: Operator, backend: BackendDep
) -> RunOut | None:
    """Commit what was staged. A run's rounds count from 1."""
    _show(backend, request_id, caller)
    rounds.commit(backend, request_id, number, body, caller.id)
    return _show(backend, request_id, caller)


@router.post("/finish")
def finish_run(
    request_id: Id,
    caller: Operator,
    backend: BackendDep,
    body: FinishIn = FinishIn(),  # noqa: B008 - FastAPI copies it
) -> RunOut | None:
    """Have the latest round's result audited and signed."""
    with writing(backend, request_id, caller) as (db, request):
        runs.finish(db, request, caller.id, early=body.early)
    lifecycle.wake(backend, request.model_name)
    return _show(backend, request_id, caller)
