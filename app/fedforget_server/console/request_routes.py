"""The list of requests, one request, and what can be done with it."""

from typing import Annotated, Literal

from fastapi import Form, Query, Response
from fastapi.responses import JSONResponse
from sqlalchemy import case

from fedforget.protocol.api.common import Id, Text
from fedforget.protocol.api.requests import FINISHED, ActionIn, PromoteIn
from fedforget_server.api import actions
from fedforget_server.api import requests as api
from fedforget_server.console import pages
from fedforget_server.console.pages import Operating, Reading
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.storage.transfers import TransferDep
from fedforget_server.erasures.lookup import present, visible_to
from fedforget_server.erasures.tables.requests import UnlearnRequest

router = pages.page_router()

PAGE_SIZE = 50
ONE = "/console/requests/{request_id}"


@router.get("/")
def list_page(
    visitor: Reading, backend: BackendDep, page: Annotated[int, Query(ge=1, le=10**6)] = 1
) -> Response:
    """Open requests by due date, so the overdue come first; then closed ones, newest first."""
    is_open = ~UnlearnRequest.cancelled & UnlearnRequest.purged_at.is_(None)
    query = visible_to(visitor.caller).order_by(
        case((is_open, UnlearnRequest.due_on)).nulls_last(), UnlearnRequest.position.desc()
    )
    with backend.read() as db:
        rows = db.scalars(query.offset((page - 1) * PAGE_SIZE).limit(PAGE_SIZE + 1))
        found = [present(backend, db, visitor.caller, row) for row in rows]
    has_more, today = len(found) > PAGE_SIZE, now().date()
    return visitor.page(
        "requests", requests=found[:PAGE_SIZE], page=page, has_more=has_more, today=today
    )


@router.get(ONE)
def request_page(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    request = api.show(backend, request_id, visitor.caller)
    is_live = request.state not in FINISHED
    return visitor.page("request", request=request, is_live=is_live, today=now().date())


@router.get(f"{ONE}/report")
def report_page(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    return api.get_report(request_id, visitor.caller, backend, accept="text/html")


@router.get(ONE + "/{document}.json")
def signed_document(
    request_id: Id, document: Literal["report", "receipt"], visitor: Reading, backend: BackendDep
) -> Response:
    if document == "report":
        return api.get_report(request_id, visitor.caller, backend)
    return JSONResponse(api.get_receipt(request_id, visitor.caller, backend))


@router.get(f"{ONE}/checkpoint")
def checkpoint(
    request_id: Id, visitor: Operating, backend: BackendDep, transfer: TransferDep
) -> Response:
    return api.download_result(request_id, visitor.caller, backend, transfer)


@router.get(f"{ONE}/purge")
def purge_page(request_id: Id, visitor: Operating, backend: BackendDep) -> Response:
    preview = actions.purge_request(request_id, visitor.caller, backend, ActionIn(dry_run=True))
    return visitor.page(
        "purge", request=api.show(backend, request_id, visitor.caller), purge=preview
    )


@router.post(f"{ONE}/purge")
def purge(
    request_id: Id,
    visitor: Operating,
    backend: BackendDep,
    confirm: Annotated[Literal["yes"], Form()],
) -> Response:
    actions.purge_request(request_id, visitor.caller, backend)
    return pages.go_to(ONE.format(request_id=request_id))


@router.post(f"{ONE}/promote")
def promote(
    request_id: Id,
    visitor: Operating,
    backend: BackendDep,
    override_reason: Annotated[Text | None, Form()] = None,
    set_aside_rounds: Annotated[bool, Form()] = False,
) -> Response:
    body = PromoteIn(override_reason=override_reason, set_aside_rounds=set_aside_rounds)
    actions.promote_request(request_id, visitor.caller, backend, body)
    return pages.go_to(ONE.format(request_id=request_id))


@router.post(ONE + "/{action}")
def cancel_or_retry(
    request_id: Id, action: Literal["cancel", "retry"], visitor: Operating, backend: BackendDep
) -> Response:
    act = actions.cancel_request if action == "cancel" else actions.retry_request
    act(request_id, visitor.caller, backend)
    return pages.go_to(ONE.format(request_id=request_id))
