"""What every page shares: the session, protection of forms, templates and error pages."""

import hmac
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader

from fedforget_server.access.callers import OPERATORS, READERS, Allow, Caller
from fedforget_server.core.problems import (
    ForbiddenError,
    RefusalError,
    UnauthorizedError,
    describe_faults,
)

COOKIE = "fedforget_session"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render(template: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(values), status, HEADERS)


def go_to(path: str) -> Response:
    return RedirectResponse(path, 303)


@dataclass(frozen=True)
class Visitor:
    caller: Caller
    csrf: str

    @property
    def may_operate(self) -> bool:
        return self.caller.role in OPERATORS.roles

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        return render(template, status, visitor=self, **values)


def check_same_site(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise ForbiddenError("cross-site", "This form was sent from another site.")


def _signed_in(rule: Allow) -> Callable[..., Coroutine[Any, Any, Visitor]]:
    async def visitor(request: Request) -> Visitor:
        token = request.cookies.get(COOKIE, "")
        caller = await rule.let_in(request, token)
        csrf = hmac.digest(token.encode(), b"csrf", "sha256").hex()
        request.state.visitor = found = Visitor(caller, csrf)
        if request.method == "POST":
            check_same_site(request)
            sent = str((await request.form(max_files=0)).get("csrf"))
            if not secrets.compare_digest(sent.encode(), csrf.encode()):
                raise ForbiddenError("bad-form", "This form is out of date. Load its page again.")
        return found

    return visitor


Reading = Annotated[Visitor, Depends(_signed_in(READERS))]
Operating = Annotated[Visitor, Depends(_signed_in(OPERATORS))]


class PageRoute(APIRoute):
    """A refusal becomes a page."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_page(request: Request) -> Response:
            try:
                return await handle(request)
            except UnauthorizedError:
                return go_to("/console/sign-in")
            except RefusalError as refusal:
                status, message = int(refusal.status), str(refusal)
            except RequestValidationError as error:
                status, message = 422, describe_faults(error.errors(), skip=1)
            visitor = getattr(request.state, "visitor", None)
            return render("error", status, visitor=visitor, error=message)

        return as_page


def page_router() -> APIRouter:
    return APIRouter(route_class=PageRoute, include_in_schema=False)
