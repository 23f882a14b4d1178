"""The form that files a request."""

from typing import Annotated, Any, get_args

from fastapi import Depends, Request, Response
from pydantic import ValidationError

from fedforget.protocol.api.requests import SCOPE_FIELDS, Ground, UnlearnRequestIn
from fedforget_server.console import pages
from fedforget_server.console.pages import Operating, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.problems import RefusalError, describe_faults
from fedforget_server.erasures import requests
from fedforget_server.registry.models import visible_to

router = pages.page_router()

LISTS = ("clients", "ids", "classes")
OPTIONAL = ("reason", "reference", "ground", "received_on", "hold_training", "promote_on_pass")


def _page(
    visitor: Visitor, backend: Backend, form: Any, status: int = 200, **values: Any
) -> Response:
    with backend.read() as db:
        models = [model.name for model in db.scalars(visible_to(visitor.caller))]
    return visitor.page("new", status, models=models, form=form, grounds=get_args(Ground), **values)


@router.get("/console/new")
def form_page(visitor: Operating, backend: BackendDep) -> Response:
    return _page(visitor, backend, {"granularity": "client"})


async def _fields(request: Request) -> dict[str, str]:
    return {name: str(value).strip() for name, value in (await request.form()).items()}


@router.post("/console/new")
def check_or_file(
    visitor: Operating, backend: BackendDep, form: Annotated[dict[str, str], Depends(_fields)]
) -> Response:
    """The form comes back filled in, with the preflight's answer or with what is wrong."""
    # The fields of the other granularities are hidden, and may still hold something.
    scope = next((f for name, f in SCOPE_FIELDS.items() if name == form.get("granularity")), ())
    given: dict[str, Any] = {
        name: list(filter(None, map(str.strip, value.splitlines()))) if name in LISTS else value
        for name in ("model", "granularity", "method", *scope, *OPTIONAL)
        if (value := form.get(name))
    }
    try:
        body = UnlearnRequestIn.model_validate(given)
        if "file" not in form:
            preflight = requests.preview(backend, body, visitor.caller)
            return _page(visitor, backend, form, preflight=preflight)
        request_id = requests.accept(backend, body, visitor.caller, None)
    except ValidationError as error:
        return _page(visitor, backend, form, 422, error=describe_faults(error.errors()))
    except RefusalError as refusal:
        return _page(visitor, backend, form, refusal.status, error=str(refusal))
    return pages.go_to(f"/console/requests/{request_id}")
