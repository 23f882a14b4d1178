from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse

from fedforget.protocol.api.common import Page
from fedforget.protocol.api.log import EventWithNote, LogFilters
from fedforget_server import log
from fedforget_server.access.callers import Admin, Reader
from fedforget_server.api import log_search
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.problems import ForbiddenError, InvalidError
from fedforget_server.log import export, keys

router = APIRouter(tags=["audit"])


class Pem(Response):
    media_type = "application/x-pem-file"


@router.get("/audit-log")
def list_events(
    caller: Reader,
    backend: BackendDep,
    paging: PagingDep,
    filters: Annotated[LogFilters, Depends()],
) -> Page[EventWithNote]:
    """Oldest first. `since` and `until` are inclusive.

    `client` is a name or a pseudonym, `request` an id or a reference, and `actor` a token's id or
    its label.
    """
    with backend.read() as db:
        page = paging.page(db, *log_search.matching(db, filters, caller), lambda event: event)
        events = log_search.with_notes(backend, db, page.items)
        return Page(items=events, next_cursor=page.next_cursor)


@router.get(
    "/audit-log/export",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/jsonl": {}, "text/csv": {}}}},
)
def export_log(
    caller: Reader,
    backend: BackendDep,
    filters: Annotated[LogFilters, Depends()],
    format: Literal["jsonl", "csv"] = "jsonl",
) -> StreamingResponse:
    """JSON Lines is the whole log with a signed head, and verifies. CSV takes the filters."""
    is_filtered = bool(filters.model_dump(exclude_none=True))
    if format == "jsonl" and caller.models is not None:
        raise ForbiddenError(
            "needs-all-models",
            "The chain runs through every model's events, so this needs a token for all models.",
        )
    if format == "jsonl" and is_filtered:
        raise InvalidError("invalid-input", "Only a whole log verifies. Filter a CSV export.")
    with backend.write() as db:
        log.record(db, caller.id, "log.exported", format=format, filtered=is_filtered)
    headers = {"Content-Disposition": f'attachment; filename="audit-log.{format}"'}
    if format == "csv":
        with backend.read() as db:
            rows = export.csv_rows(backend, *log_search.matching(db, filters, caller))
        return StreamingResponse(rows, headers=headers, media_type="text/csv")
    lines = export.json_lines(backend)
    return StreamingResponse(lines, headers=headers, media_type="application/jsonl")


@router.get("/audit-log/head")
def get_signed_head(_: Reader, backend: BackendDep) -> dict[str, Any]:
    """The log's length and last hash, signed. Kept elsewhere, it shows any later rewriting."""
    with backend.read() as db:
        return keys.signed_head(db, backend.settings)


@router.get("/signing-key", response_class=Pem)
def get_signing_keys(backend: BackendDep) -> str:
    """The public keys, the current one first. Needs no token."""
    with backend.read() as db:
        return keys.public_pem(db)


@router.post("/signing-key/rotate", response_class=Pem)
def rotate_signing_key(caller: Admin, backend: BackendDep) -> str:
    """Sign with a new key from now on."""
    with backend.write() as db:
        keys.rotate(db, backend.settings, caller.id)
        return keys.public_pem(db)
