"""The audit log."""

from typing import Literal

from fastapi import Request, Response
from pydantic import ValidationError

from fedforget.errors import VerificationError
from fedforget.evidence import chain, statements
from fedforget.protocol.api.log import LogFilters
from fedforget_server.api import audit_log as api
from fedforget_server.console import pages
from fedforget_server.console.pages import Reading
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.core.problems import describe_faults
from fedforget_server.log import export, keys

router = pages.page_router()


@router.get("/console/log")
def log_page(
    request: Request, visitor: Reading, backend: BackendDep, paging: PagingDep
) -> Response:
    asked = {name: request.query_params.get(name, "").strip() for name in LogFilters.model_fields}
    given = {name: value for name, value in asked.items() if value}
    # The form asks for whole days.
    times = {"since": "T00:00:00Z", "until": "T23:59:59.999999Z"}
    try:
        filters = LogFilters.model_validate({k: v + times.get(k, "") for k, v in given.items()})
    except ValidationError as error:
        return visitor.page("log", 422, asked=asked, error=describe_faults(error.errors()))
    events = api.list_events(visitor.caller, backend, paging, filters)
    return visitor.page("log", asked=asked, given=given, events=events)


@router.get("/console/log/export.{form}")
def export_log(form: Literal["jsonl", "csv"], visitor: Reading, backend: BackendDep) -> Response:
    return api.export_log(visitor.caller, backend, form)


@router.get("/console/log/check")
def check_chain(visitor: Reading, backend: BackendDep) -> Response:
    with backend.read() as db:
        public = statements.public_keys(keys.public_pem(db).encode())
    lines = (line for chunk in export.json_lines(backend) for line in chunk.encode().splitlines())
    try:
        return visitor.page("chain", events=chain.verify_export(lines, public))
    except VerificationError as error:
        return visitor.page("chain", fault=str(error))
