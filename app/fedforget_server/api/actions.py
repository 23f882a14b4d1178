"""What can be done with a request once it is filed. `{"dry_run": true}` previews."""

from fastapi import APIRouter

from fedforget.protocol.api.common import Id
from fedforget.protocol.api.requests import (
    ActionIn,
    ExtensionIn,
    LegalHoldIn,
    PromoteIn,
    Promotion,
    Purge,
    UnlearnRequestOut,
)
from fedforget_server.access.callers import Caller, Officer, Operator
from fedforget_server.api.requests import show
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.idempotency import IdempotencyKey
from fedforget_server.erasures import legal, lifecycle, promotion, purge, requests
from fedforget_server.erasures.lookup import get_request, writing
from fedforget_server.log import notes

router = APIRouter(prefix="/unlearn-requests/{request_id}", tags=["requests"])

ACT, PROMOTE = ActionIn(), PromoteIn()  # no body means: do it


def _show_and_wake(backend: Backend, request_id: str, caller: Caller) -> UnlearnRequestOut:
    request = show(backend, request_id, caller)
    lifecycle.wake(backend, request.model)
    return request


@router.post("/cancel")
def cancel_request(
    request_id: Id, caller: Operator, backend: BackendDep, body: ActionIn = ACT
) -> UnlearnRequestOut:
    """Withdraw it, at any time before its promotion. The rest of its batch goes on."""
    with writing(backend, request_id, caller) as (db, request):
        requests.cancel(db, request, caller.id, dry_run=body.dry_run)
    return _show_and_wake(backend, request_id, caller)


@router.post("/retry")
def retry_request(
    request_id: Id,
    caller: Operator,
    backend: BackendDep,
    body: ActionIn = ACT,
    idempotency_key: IdempotencyKey = None,
) -> UnlearnRequestOut:
    """Run it again with its batch, from the model as it is now."""
    with writing(backend, request_id, caller) as (db, request):
        requests.retry(db, request, caller, idempotency_key, dry_run=body.dry_run)
    return _show_and_wake(backend, request_id, caller)


@router.post("/expedite")
def expedite_request(request_id: Id, caller: Officer, backend: BackendDep) -> UnlearnRequestOut:
    """Mark it urgent: its batch no longer waits for the model's schedule."""
    with writing(backend, request_id, caller) as (db, request):
        requests.expedite(db, request, caller.id)
    return _show_and_wake(backend, request_id, caller)


@router.post("/promote")
def promote_request(
    request_id: Id, caller: Operator, backend: BackendDep, body: PromoteIn = PROMOTE
) -> Promotion:
    """Make its result the model's head, for its whole batch."""
    show(backend, request_id, caller)
    return promotion.promote(backend, request_id, body, caller.id)


@router.post("/purge")
def purge_request(
    request_id: Id, caller: Operator, backend: BackendDep, body: ActionIn = ACT
) -> Purge:
    """Destroy what its batch's data went into. If this is interrupted, send it again."""
    show(backend, request_id, caller)
    return purge.purge(backend, request_id, caller.id, dry_run=body.dry_run)


@router.put("/extension")
def extend_deadline(
    request_id: Id, body: ExtensionIn, caller: Officer, backend: BackendDep
) -> UnlearnRequestOut:
    """Refused once the deadline has passed, and if it would shorten an earlier extension."""
    model = show(backend, request_id, caller).model
    with notes.staged(backend, model, body.reason) as reason, backend.write(model) as db:
        legal.extend(db, get_request(db, request_id), body.months, reason, caller.id)
    return show(backend, request_id, caller)


@router.put("/legal-hold")
def set_legal_hold(
    request_id: Id, body: LegalHoldIn, caller: Officer, backend: BackendDep
) -> UnlearnRequestOut:
    """While any of a model's requests is held, nothing of that model is purged."""
    model = show(backend, request_id, caller).model
    with notes.staged(backend, model, body.reason) as reason, backend.write(model) as db:
        legal.set_hold(db, get_request(db, request_id), body.held, reason, caller.id)
    return show(backend, request_id, caller)
