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
from fedforget_server.core.problems import ForbiddenError
from fedforget_server.log import export, keys, notes
from fedforget_server.log.tables import Event, EventNote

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
    """Oldest first. `since` and `until` are inclusive; `client` is a name or a pseudonym."""
    with backend.read() as db:
        query, position = log_search.matching(db, filters)
        if caller.models is not None:
            query = query.where(Event.model.in_(caller.models))

        def with_note(event: Event) -> EventWithNote:
            note = db.get(EventNote, event.seq) if "note_commitment" in event.details else None
            text = note and notes.read(backend, note.blob)
            return EventWithNote.model_validate({**vars(event), "note": text})

        return paging.page(db, query, position, with_note)


@router.get(
    "/audit-log/export",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/jsonl": {}, "text/csv": {}}}},
)
def export_log(
    caller: Reader, backend: BackendDep, format: Literal["jsonl", "csv"] = "jsonl"
) -> StreamingResponse:
    """The whole log. JSON Lines ends in a signed head, and is the form that verifies."""
    if caller.models is not None:
        raise ForbiddenError(
            "needs-all-models",
            "The chain runs through every model's events, so this needs a token for all models.",
        )
    with backend.write() as db:
        log.record(db, caller.id, "log.exported", format=format)
    headers = {"Content-Disposition": f'attachment; filename="audit-log.{format}"'}
    if format == "csv":
        return StreamingResponse(export.csv_rows(backend), headers=headers, media_type="text/csv")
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
