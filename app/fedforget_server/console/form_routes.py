"""The form that files a request."""

import secrets
from typing import Any

from fastapi import Response
from starlette.datastructures import UploadFile

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.requests import SCOPE_FIELDS, UnlearnRequestIn
from fedforget_server.api.requests import OPERATORS_OPTIONS, check_may_file
from fedforget_server.console import pages, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.id_uploads import ids_in, lines_of
from fedforget_server.console.visitors import Filing, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures import requests

router = pages.page_router()

LISTS = ("clients", "ids", "classes")
COMMON = ("model", "granularity", "method", "reason", "reference", "ground", "received_on")
SCOPES = tuple(sorted(set[str]().union(*(forms[0] for forms in SCOPE_FIELDS.values()))))


@router.get("/new")
def form_page(visitor: Filing, backend: BackendDep) -> Response:
    return _page(visitor, backend, {"granularity": "client", **visitor.given("model")})


@router.post("/new")
def check_or_file(visitor: Filing, backend: BackendDep) -> Response:
    """The form comes back filled in, with the preflight's answer or with what is wrong."""
    form = visitor.given(*COMMON, *SCOPES, *OPERATORS_OPTIONS, "id_column", "nonce")
    try:
        upload = visitor.form.get("id_file")
        if (
            isinstance(upload, UploadFile)
            and upload.filename
            and form.get("granularity") == "instance"
        ):
            # A browser cannot be handed its file back, so the ids return as text, to be mended.
            ids = ids_in(backend, upload, form.get("id_column"))
            form["ids"] = "\n".join(dict.fromkeys([*lines_of(form.get("ids", "")), *ids]))
        body = _body(form)
        check_may_file(visitor.caller, body)
        if "file" not in visitor.form:
            preflight = requests.preview(backend, body, visitor.caller)
            return _page(visitor, backend, form, preflight=preflight, checked=body)
        # A second click on the same form finds the request that the first one filed.
        key = json_sha256([form["nonce"], body.model_dump_json()]) if "nonce" in form else None
        request_id = requests.accept(backend, body, visitor.caller, key)
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return _page(visitor, backend, form, status, error=message)
    return visitor.go_to(f"requests/{request_id}")


def _page(
    visitor: Visitor, backend: Backend, form: dict[str, str], status: int = 200, **values: Any
) -> Response:
    with backend.read() as db:
        models = model_names(db, visitor.caller)
    if not models:
        return visitor.page("welcome", models=models)
    values |= {"nonce": secrets.token_hex(16), "most_bytes": backend.settings.max_json_bytes}
    return visitor.page("new", status, models=models, form=form, **values)


def _body(form: dict[str, str]) -> UnlearnRequestIn:
    # The fields of the other granularities are hidden, and may still hold something.
    scope = next(
        (f[0] for name, f in SCOPE_FIELDS.items() if name == form.get("granularity")), set()
    )
    if empty := sorted(scope - form.keys()):
        raise InvalidError("invalid-input", f"{wording.LABELS[empty[0]]}: this is needed.")
    given = {
        name: lines_of(form[name]) if name in LISTS else form[name]
        for name in (*COMMON, *scope, *OPERATORS_OPTIONS)
        if name in form
    }
    return UnlearnRequestIn.model_validate(given)
