"""The audit log."""

from typing import Annotated, Any

from fastapi import Query, Response

from fedforget.errors import VerificationError
from fedforget.evidence import chain, statements
from fedforget.protocol.api.common import LARGEST_INTEGER
from fedforget.protocol.api.log import LogFilters
from fedforget_server.api import audit_log as api
from fedforget_server.api import log_search
from fedforget_server.console import events, pages, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.visitors import Reading, Visitor
from fedforget_server.core.backend import BackendDep
from fedforget_server.log import export, keys

router = pages.page_router()

PAGE_SIZE = 50
TIMES = {"since": "T00:00:00Z", "until": "T23:59:59.999999Z"}  # the form asks for whole days


def _filters(visitor: Visitor) -> LogFilters:
    given = visitor.given(*LogFilters.model_fields)
    return LogFilters.model_validate({k: v + TIMES.get(k, "") for k, v in given.items()})


@router.get("/log")
def log_page(
    visitor: Reading,
    backend: BackendDep,
    before: Annotated[int, Query(ge=1, le=LARGEST_INTEGER)] = LARGEST_INTEGER,
) -> Response:
    status, values = 200, dict[str, Any](given=visitor.given(*LogFilters.model_fields))
    with backend.read() as db:
        try:
            query, seq = log_search.matching(db, _filters(visitor), visitor.caller)
            newest = query.where(seq < before).order_by(seq.desc()).limit(PAGE_SIZE + 1)
            found = db.scalars(newest).all()
            values["entries"] = events.entries_of(backend, db, found[:PAGE_SIZE])
            values["has_more"] = len(found) > PAGE_SIZE
        except wording.REFUSALS as refusal:
            status, values["error"] = wording.explain(refusal)
        models = model_names(db, visitor.caller)
    return visitor.page("log", status, actions=events.ACTIONS, models=models, **values)


@router.get("/log/export.csv")
def export_matching(visitor: Reading, backend: BackendDep) -> Response:
    try:
        return api.export_log(visitor.caller, backend, _filters(visitor), "csv")
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return visitor.page("error", status, error=message)


@router.get("/log/export.jsonl")
def export_whole(visitor: Reading, backend: BackendDep) -> Response:
    return api.export_log(visitor.caller, backend, LogFilters())


@router.get("/log/check")
def check_chain(visitor: Reading, backend: BackendDep) -> Response:
    with backend.read() as db:
        public = statements.public_keys(keys.public_pem(db).encode())
    lines = (line for chunk in export.json_lines(backend) for line in chunk.encode().splitlines())
    try:
        return visitor.page("chain", events=chain.verify_export(lines, public))
    except VerificationError as error:
        return visitor.page("chain", fault=str(error))
