"""The form that files a request."""

import secrets
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from starlette.datastructures import UploadFile

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.requests import Granularity, UnlearnRequestIn
from fedforget_server.api.requests import OPERATORS_OPTIONS, check_may_file
from fedforget_server.console import pages, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.id_uploads import ids_in, lines_of
from fedforget_server.console.visitors import Filing, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures import requests
from fedforget_server.registry.models import get_model

router = pages.page_router()


@dataclass(frozen=True)
class Kind:
    """One choice of what is to be forgotten. The fields of the others are hidden, not emptied."""

    granularity: Granularity
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    file_fills: str | None = None


KINDS = {
    "person": Kind("instance", ("subjects",), ("client",), file_fills="subjects"),
    "instance": Kind("instance", ("client", "ids"), file_fills="ids"),
    "client": Kind("client", ("clients",), ("send_to_leaver",)),
    "class": Kind("class", ("classes",)),
}
LISTS = ("subjects", "clients", "ids", "classes")
COMMON = (
    "model",
    "method",
    "reason",
    "reference",
    "ground",
    "received_on",
    "urgent",
    *OPERATORS_OPTIONS,
)
SCOPES = {name for kind in KINDS.values() for name in (*kind.needed, *kind.optional)}


@router.get("/new")
def form_page(visitor: Filing, backend: BackendDep) -> Response:
    return _page(visitor, backend, {"granularity": "person", **visitor.given("model")})


@router.post("/new")
def check_or_file(visitor: Filing, backend: BackendDep) -> Response:
    """The form comes back filled in, with the preflight's answer or with what is wrong."""
    form = visitor.given(*COMMON, *SCOPES, "granularity", "id_column", "nonce")
    try:
        kind, upload = KINDS.get(form.get("granularity", "")), visitor.form.get("id_file")
        if kind is None:
            raise _needed("granularity")
        if isinstance(upload, UploadFile) and upload.filename and (box := kind.file_fills):
            # A browser cannot be handed its file back, so the ids return as text, to be mended.
            ids = ids_in(backend, upload, form.get("id_column"))
            form[box] = "\n".join(dict.fromkeys([*lines_of(form.get(box, "")), *ids]))
        body = _body(kind, form)
        check_may_file(visitor.caller, body)
        if "file" not in visitor.form:
            return _page(visitor, backend, form, **_checked(visitor, backend, body))
        # A second click on the same form finds the request that the first one filed.
        key = json_sha256([form["nonce"], body.model_dump_json()]) if "nonce" in form else None
        request_id = requests.accept(backend, body, visitor.caller, key)
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return _page(visitor, backend, form, status, error=message)
    return visitor.go_to(f"requests/{request_id}")


def _checked(visitor: Visitor, backend: Backend, body: UnlearnRequestIn) -> dict[str, Any]:
    preflight = requests.preview(backend, body, visitor.caller)
    with backend.read() as db:
        is_private = bool(get_model(db, body.model).privacy)
    return {"preflight": preflight, "checked": body, "is_private": is_private}


def _page(
    visitor: Visitor, backend: Backend, form: dict[str, str], status: int = 200, **values: Any
) -> Response:
    with backend.read() as db:
        models = model_names(db, visitor.caller)
    if not models:
        return visitor.page("welcome", models=models)
    values |= {"nonce": secrets.token_hex(16), "most_bytes": backend.settings.max_json_bytes}
    return visitor.page("new", status, models=models, form=form, **values)


def _needed(name: str) -> InvalidError:
    return InvalidError("invalid-input", f"{wording.LABELS[name]}: this is needed.")


def _body(kind: Kind, form: dict[str, str]) -> UnlearnRequestIn:
    if empty := [name for name in kind.needed if name not in form]:
        raise _needed(empty[0])
    given: dict[str, Any] = {
        name: lines_of(form[name]) if name in LISTS else form[name]
        for name in (*COMMON, *kind.needed, *kind.optional)
        if name in form
    }
    if given.pop("send_to_leaver", None):
        given["parameters"] = {"send_to_leaver": True}
    return UnlearnRequestIn.model_validate({**given, "granularity": kind.granularity})
