from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query
from sqlalchemy import select

from fedforget.protocol.api.common import LARGEST_INTEGER, Id, ModelName, Name, Page
from fedforget.protocol.api.models import RoundIn, RoundOut, UpdateOut
from fedforget_server.access.callers import Operator, Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.storage.transfers import TAKES_TENSORS, TransferDep
from fedforget_server.core.storage.weights import largest_upload
from fedforget_server.registry import commit, staging
from fedforget_server.registry.models import get_model
from fedforget_server.registry.staging import Slot, UpdateKind
from fedforget_server.registry.tables.rounds import RESULT, Round

router = APIRouter(prefix="/models/{model}/rounds", tags=["rounds"])

Number = Annotated[int, Path(ge=0, le=LARGEST_INTEGER)]


def _slot(
    model: ModelName,
    number: Number,
    caller: Operator,
    backend: BackendDep,
    run: Annotated[Name | None, Query(description="Default: the latest round's.")] = None,
    base: Annotated[Id | None, Query(description="Default: the head.")] = None,
) -> Slot:
    with backend.read() as db:
        return Slot.of(db, get_model(db, model, caller), number, run, base)


def _trusted_by(
    caller: Operator,
    trust_base: Annotated[
        bool, Query(description="It was trained from its base, though it looks otherwise.")
    ] = False,
) -> str | None:
    return caller.id if trust_base else None


SlotDep = Annotated[Slot, Depends(_slot)]
TrustedBy = Annotated[str | None, Depends(_trusted_by)]


@router.put("/{number}/updates/{client}", **TAKES_TENSORS)
def upload_update(
    slot: SlotDep,
    client: Name,
    examples: Annotated[float, Query(ge=0, le=1e15, description="Its weight in the average.")],
    backend: BackendDep,
    transfer: TransferDep,
    trusted_by: TrustedBy,
    kind: Annotated[UpdateKind, Query(description="`delta`: already less the base.")] = "weights",
) -> UpdateOut:
    """Stage a client's trained weights. With no examples, the client is left out of the round."""
    most = largest_upload(slot.model.spec.manifest)
    with transfer.receive(slot.model.name, most, to_keep=False) as upload:
        given = upload if examples else None
        update = staging.stage(backend, slot, client, examples, given, kind, trusted_by)
    return UpdateOut.model_validate(update)


@router.put("/{number}/result", status_code=204, **TAKES_TENSORS)
def upload_result(
    slot: SlotDep, backend: BackendDep, transfer: TransferDep, trusted_by: TrustedBy
) -> None:
    """Stage the aggregated weights. Without them, the result is the updates' weighted average."""
    with transfer.receive(slot.model.name, largest_upload(slot.model.spec.manifest)) as upload:
        staging.stage(backend, slot, RESULT, 0, upload, trusted_by=trusted_by)


@router.put("/{number}")
def commit_round(
    model: ModelName,
    number: Number,
    caller: Operator,
    backend: BackendDep,
    body: RoundIn = RoundIn(),  # noqa: B008 - FastAPI copies it
) -> RoundOut:
    """Commit what was staged and move the head, all or nothing. Safe to repeat."""
    slot = _slot(model, number, caller, backend, body.run, body.base)
    return RoundOut.model_validate(commit.commit(backend, slot, body, caller.id))


@router.delete("/{number}", status_code=204)
def abandon_round(slot: SlotDep, backend: BackendDep) -> None:
    """Drop what was staged. A committed round is left as it is."""
    with backend.write(slot.model.name) as db:
        staging.abandon(db, list(slot.updates(db).values()))
    backend.blobs.sweep(model_name=slot.model.name)


@router.get("")
def list_rounds(
    model: ModelName, caller: Reader, backend: BackendDep, paging: PagingDep
) -> Page[RoundOut]:
    with backend.read() as db:
        query = select(Round).filter_by(model_name=get_model(db, model, caller).name)
        return paging.page(db, query, Round.position, RoundOut.model_validate)
