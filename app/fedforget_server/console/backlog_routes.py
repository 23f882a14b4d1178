"""Filing many cases from one spreadsheet."""

import secrets
from typing import Any

from fastapi import Response
from pydantic import ValidationError
from starlette.datastructures import UploadFile

from fedforget.case_files import Case, read_cases
from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.requests import MOST_FILED_AT_ONCE, UnlearnRequestIn
from fedforget_server.console import pages, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.id_uploads import read_upload
from fedforget_server.console.visitors import Filing, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures import backlogs

router = pages.page_router()


@router.get("/new-many")
def form_page(visitor: Filing, backend: BackendDep) -> Response:
    return _page(visitor, backend)


@router.post("/new-many")
def file_many(visitor: Filing, backend: BackendDep) -> Response:
    upload, shared = visitor.form.get("case_file"), visitor.given("model", "method")
    try:
        if not (isinstance(upload, UploadFile) and upload.filename):
            raise InvalidError("invalid-input", f"{wording.LABELS['case_file']}: this is needed.")
        cases = read_upload(backend, upload, read_cases)
        if len(cases) > MOST_FILED_AT_ONCE:
            most = f"This page takes {MOST_FILED_AT_ONCE:,} at once: split the file."
            raise InvalidError("bad-file", f"{upload.filename} has {len(cases):,} cases. {most}")
        bodies = [_body(case, shared) for case in cases]
        # A second click on the same form finds the requests that the first one filed.
        nonce = visitor.given("nonce")
        key = json_sha256([nonce, *(body.model_dump_json() for body in bodies)]) if nonce else None
        filings = backlogs.accept_all(backend, bodies, visitor.caller, key)
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return _page(visitor, backend, status, error=message)
    return _page(visitor, backend, filed=list(zip(cases, filings, strict=True)))


def _body(case: Case, shared: dict[str, str]) -> UnlearnRequestIn:
    named = case.request.keys()
    granularity = "class" if "classes" in named else "client" if "clients" in named else "instance"
    try:
        return UnlearnRequestIn.model_validate(
            {**shared, **case.request, "granularity": granularity}
        )
    except ValidationError as error:
        raise InvalidError("bad-file", f"Line {case.line}. {wording.explain(error)[1]}") from error


def _page(visitor: Visitor, backend: Backend, status: int = 200, **values: Any) -> Response:
    with backend.read() as db:
        models = model_names(db, visitor.caller)
    if not models:
        return visitor.page("welcome", models=models)
    values |= {"nonce": secrets.token_hex(16), "most_bytes": backend.settings.max_json_bytes}
    form = visitor.given("model", "method")
    return visitor.page("new_many", status, models=models, form=form, **values)
