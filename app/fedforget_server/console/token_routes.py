"""Letting people in, and taking that back."""

from typing import Any

from fastapi import Response

from fedforget.protocol.api.access import TokenIn
from fedforget.protocol.api.common import Id
from fedforget_server.api import tokens as api
from fedforget_server.console import pages, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.visitors import Administering, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.paging import Paging, PagingDep

router = pages.page_router()


def _page(
    visitor: Visitor, backend: Backend, paging: Paging, status: int = 200, **values: Any
) -> Response:
    with backend.read() as db:
        models = model_names(db, visitor.caller)
    tokens = api.list_tokens(visitor.caller, backend, paging)
    return visitor.page("tokens", status, tokens=tokens, models=models, now=now(), **values)


@router.get("/tokens")
def tokens_page(visitor: Administering, backend: BackendDep, paging: PagingDep) -> Response:
    return _page(visitor, backend, paging, form={})


@router.post("/tokens")
def issue(visitor: Administering, backend: BackendDep, paging: PagingDep) -> Response:
    form = visitor.given("role", "label", "models", "days")
    try:
        body = TokenIn.model_validate(
            form | {"models": [form["models"]] if "models" in form else None}
        )
        issued = api.create_token(body, visitor.caller, backend)
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return _page(visitor, backend, paging, status, form=form, error=message)
    return _page(visitor, backend, paging, form={}, issued=issued)


@router.post("/tokens/{token_id}/revoke")
def revoke(token_id: Id, visitor: Administering, backend: BackendDep) -> Response:
    api.revoke_token(token_id, visitor.caller, backend)
    return visitor.go_to("tokens")
