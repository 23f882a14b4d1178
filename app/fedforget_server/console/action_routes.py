"""What can be done with one request. A refusal shows its page again, with what was typed."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import Response

from fedforget.protocol.api.common import Id
from fedforget.protocol.api.requests import ActionIn, ExtensionIn, LegalHoldIn, PromoteIn
from fedforget_server.api import actions
from fedforget_server.api.requests import show
from fedforget_server.console import pages, wording
from fedforget_server.console.case_routes import show_case
from fedforget_server.console.cases import case_of, names_of_recipients
from fedforget_server.console.visitors import Filing, Operating, Visitor
from fedforget_server.core.backend import Backend, BackendDep

router = pages.page_router(pages.PREFIX + "/requests/{request_id}")


def _attempt(
    visitor: Visitor, backend: Backend, request_id: str, name: str, act: Callable[[], object]
) -> Response:
    try:
        act()
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return show_case(visitor, backend, request_id, status, error=message, attempted=name)
    return visitor.go_to(f"requests/{request_id}")


@router.post("/extend")
def extend(request_id: Id, visitor: Filing, backend: BackendDep) -> Response:
    def act() -> None:
        given: dict[str, Any] = visitor.given("reason")
        given["months"] = {"1": 1, "2": 2}.get(str(visitor.form.get("months")))
        body = ExtensionIn.model_validate(given)
        actions.extend_deadline(request_id, body, visitor.caller, backend)

    return _attempt(visitor, backend, request_id, "extend", act)


@router.post("/hold")
def hold(request_id: Id, visitor: Filing, backend: BackendDep) -> Response:
    def act() -> None:
        body = LegalHoldIn.model_validate(visitor.given("held", "reason"))
        actions.set_legal_hold(request_id, body, visitor.caller, backend)

    return _attempt(visitor, backend, request_id, "hold", act)


@router.post("/expedite")
def expedite(request_id: Id, visitor: Filing, backend: BackendDep) -> Response:
    act = partial(actions.expedite_request, request_id, visitor.caller, backend)
    return _attempt(visitor, backend, request_id, "expedite", act)


@router.post("/promote")
def promote(request_id: Id, visitor: Operating, backend: BackendDep) -> Response:
    def act() -> None:
        body = PromoteIn.model_validate(visitor.given("override_reason", "set_aside_rounds"))
        actions.promote_request(request_id, visitor.caller, backend, body)

    return _attempt(visitor, backend, request_id, "promote", act)


@router.get("/purge")
def purge_page(request_id: Id, visitor: Operating, backend: BackendDep) -> Response:
    return _confirmation(visitor, backend, request_id)


@router.post("/purge")
def purge(request_id: Id, visitor: Operating, backend: BackendDep) -> Response:
    model = show(backend, request_id, visitor.caller).model
    if visitor.given("confirm") != {"confirm": model}:
        error = f"Nothing was purged. To confirm, type the model's name: {model}"
        return _confirmation(visitor, backend, request_id, 422, error=error)
    act = partial(actions.purge_request, request_id, visitor.caller, backend)
    return _attempt(visitor, backend, request_id, "purge", act)


def _confirmation(
    visitor: Visitor, backend: Backend, request_id: str, status: int = 200, **values: Any
) -> Response:
    case = case_of(backend, request_id, visitor.caller)
    if case.request.purged_at:
        return visitor.go_to(f"requests/{request_id}")
    try:
        preview = actions.purge_request(request_id, visitor.caller, backend, ActionIn(dry_run=True))
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return show_case(visitor, backend, request_id, status, error=message)
    values["recipients"] = names_of_recipients(backend, preview)
    return visitor.page("purge", status, case=case, purge=preview, **values)


@router.post("/{action}")
def cancel_or_retry(
    request_id: Id, action: Literal["cancel", "retry"], visitor: Operating, backend: BackendDep
) -> Response:
    act = actions.cancel_request if action == "cancel" else actions.retry_request
    return _attempt(
        visitor, backend, request_id, action, partial(act, request_id, visitor.caller, backend)
    )
