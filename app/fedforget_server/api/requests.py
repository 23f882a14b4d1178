"""Filing a request, and reading it and its results."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Response
from fastapi.responses import JSONResponse

from fedforget.protocol.api.common import Id, Page
from fedforget.protocol.api.requests import (
    FINISHED,
    ManyIn,
    ManyOut,
    Preflight,
    RequestFilters,
    ScopeOpening,
    UnlearnRequestIn,
    UnlearnRequestOut,
)
from fedforget_server.access.callers import OPERATORS, Caller, Officer, Operator, Reader
from fedforget_server.api.checkpoints import WithFrozen
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.idempotency import IdempotencyKey
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.polling import Wait, poll
from fedforget_server.core.problems import ConflictError, ForbiddenError, GoneError
from fedforget_server.core.storage.transfers import GIVES_TENSORS, TransferDep
from fedforget_server.erasures import backlogs, requests, search
from fedforget_server.erasures.lookup import (
    WITH_REASONS,
    get_request,
    present,
    present_all,
    record_event,
    result_id,
    writing,
)
from fedforget_server.erasures.reports import page
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.registry import checkpoints

router = APIRouter(prefix="/unlearn-requests", tags=["requests"])

OPERATORS_OPTIONS = ("hold_training", "promote_on_pass", "set_aside_rounds")


def show(backend: Backend, request_id: str, caller: Caller) -> UnlearnRequestOut:
    with backend.read() as db:
        return present(backend, db, caller, get_request(db, request_id, caller))


def check_may_file(caller: Caller, body: UnlearnRequestIn) -> None:
    """An officer may not promote or stop training, so cannot ask for either in a request."""
    asked = [name for name in OPERATORS_OPTIONS if getattr(body, name)]
    if asked and caller.role not in OPERATORS.roles:
        raise ForbiddenError("wrong-role", f'Only an operator may file with "{asked[0]}".')


@router.post(
    "", status_code=202, responses={200: {"model": Preflight, "description": "For a dry run."}}
)
def create_unlearn_request(
    body: UnlearnRequestIn,
    caller: Officer,
    backend: BackendDep,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> UnlearnRequestOut | Preflight:
    """Ask for clients, people, some of a client's records, or classes to be forgotten."""
    check_may_file(caller, body)
    if body.dry_run:
        response.status_code = 200
        return requests.preview(backend, body, caller)
    request_id = requests.accept(backend, body, caller, idempotency_key)
    response.headers["Location"] = f"/unlearn-requests/{request_id}"
    return show(backend, request_id, caller)


@router.post("/many")
def create_unlearn_requests(
    body: ManyIn, caller: Officer, backend: BackendDep, idempotency_key: IdempotencyKey = None
) -> ManyOut:
    """File them for one job. One that is refused does not stop the rest.

    One with the reference, date and data of a request that stands is not filed again.
    """
    for each in body.requests:
        check_may_file(caller, each)
    return ManyOut(items=backlogs.accept_all(backend, body.requests, caller, idempotency_key))


@router.get("")
def list_unlearn_requests(
    caller: Reader,
    backend: BackendDep,
    paging: PagingDep,
    filters: Annotated[RequestFilters, Depends()],
) -> Page[UnlearnRequestOut]:
    """`search` is part of a reference, or the start of an id.

    `due_from`, `due_by` and `overdue` match only requests that are neither purged nor cancelled.
    """
    query = search.matching(caller, filters).options(*WITH_REASONS)
    with backend.read() as db:
        rows = paging.page(db, query, UnlearnRequest.position, lambda row: row)
        return Page(
            items=present_all(backend, db, caller, rows.items), next_cursor=rows.next_cursor
        )


@router.get("/{request_id}")
async def get_unlearn_request(
    request_id: Id, caller: Reader, backend: BackendDep, wait: Wait = 0
) -> UnlearnRequestOut:
    """With `wait`, the answer comes as soon as the job has ended."""
    look = partial(show, backend, request_id, caller)
    seen = await backend.look_up(look)
    if not wait or seen.state in FINISHED:
        return seen
    return await poll(backend, seen.job_id, look, lambda seen: seen.state in FINISHED, wait)


@router.get("/{request_id}/checkpoint", **GIVES_TENSORS)
def download_result(
    request_id: Id,
    caller: Operator,
    backend: BackendDep,
    transfer: TransferDep,
    frozen: WithFrozen = True,
) -> Response:
    """The result, whatever its verdict."""
    with writing(backend, request_id, caller) as (db, request):
        checkpoint = checkpoints.get_checkpoint(db, result_id(request))
        file = checkpoints.record_download(db, checkpoint, caller, request_id, with_frozen=frozen)
    return transfer.send(file, checkpoint.id)


@router.get("/{request_id}/report", responses={200: {"content": {"text/html": {}}}})
def get_report(
    request_id: Id, caller: Reader, backend: BackendDep, accept: Annotated[str, Header()] = ""
) -> Response:
    """The signed report, as a DSSE envelope; or, when HTML is asked for, a page drawn from it."""
    with writing(backend, request_id, caller) as (db, request):
        result_id(request)
        record_event(db, caller.id, "report.downloaded", request, job=request.job_id)
        envelope = request.report.envelope if request.report else {}
    response = page.render(envelope) if "text/html" in accept else JSONResponse(envelope)
    response.headers["Cache-Control"] = "no-store"
    return response


@router.get("/{request_id}/receipt")
def get_receipt(request_id: Id, caller: Reader, backend: BackendDep) -> dict[str, Any]:
    """The signed receipt of the purge, as a DSSE envelope."""
    with backend.read() as db:
        receipt = get_request(db, request_id, caller).receipt
    if receipt is None:
        raise ConflictError("not-purged", f"Request {request_id} has not been purged.")
    return receipt


@router.get("/{request_id}/scope")
def open_scope_commitment(request_id: Id, caller: Operator, backend: BackendDep) -> ScopeOpening:
    """What the report's commitment stands for. Keep it if you may need to prove the scope later."""
    with backend.read() as db:
        note = get_request(db, request_id, caller).scope_note
        if note is None:
            raise GoneError(
                "purged", f"The scope of request {request_id} was destroyed by a purge."
            )
        return ScopeOpening.model_validate(notes.opening(backend, note))
