"""One request, and its documents."""

from typing import Any, Literal

from fastapi import Response
from fastapi.responses import JSONResponse, PlainTextResponse

from fedforget.protocol.api.common import Id
from fedforget_server.api import evidence
from fedforget_server.api import requests as api
from fedforget_server.console import letters, pages
from fedforget_server.console.cases import case_of, names_of_recipients
from fedforget_server.console.visitors import Operating, Reading, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.storage.transfers import TransferDep
from fedforget_server.erasures.legal import due_date

router = pages.page_router(pages.PREFIX + "/requests/{request_id}")


def show_case(
    visitor: Visitor, backend: Backend, request_id: str, status: int = 200, **values: Any
) -> Response:
    case = case_of(backend, request_id, visitor.caller)
    dates = {months: due_date(case.request.received_on, months) for months in (1, 2)}
    extensions = {months: day for months, day in dates.items() if day > case.request.due_on}
    values |= {"extensions": extensions, "recipients": names_of_recipients(backend, case.purge)}
    return visitor.page("case", status, case=case, **values)


@router.get("")
def case_page(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    return show_case(visitor, backend, request_id)


@router.get("/report")
def report_page(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    return api.get_report(request_id, visitor.caller, backend, accept="text/html")


@router.get("/{document}.json")
def signed_document(
    request_id: Id, document: Literal["report", "receipt"], visitor: Reading, backend: BackendDep
) -> Response:
    if document == "report":
        return api.get_report(request_id, visitor.caller, backend)
    return JSONResponse(api.get_receipt(request_id, visitor.caller, backend))


@router.get("/evidence")
def bundle(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    return evidence.download_evidence(request_id, visitor.caller, backend)


@router.get("/checkpoint")
def checkpoint(
    request_id: Id, visitor: Operating, backend: BackendDep, transfer: TransferDep
) -> Response:
    return api.download_result(request_id, visitor.caller, backend, transfer)


@router.get("/letter")
def letter_page(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    case = case_of(backend, request_id, visitor.caller)
    return visitor.page("letter", case=case, paragraphs=letters.paragraphs(case, now().date()))


@router.get("/letter.txt")
def letter_file(request_id: Id, visitor: Reading, backend: BackendDep) -> Response:
    paragraphs = letters.paragraphs(case_of(backend, request_id, visitor.caller), now().date())
    headers = {"Content-Disposition": f'attachment; filename="letter-{request_id}.txt"'}
    return PlainTextResponse("\n\n".join(paragraphs) + "\n", headers=headers)
