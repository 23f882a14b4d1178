"""What every page shares: templates, links, headers and error pages.

Every link and redirect is relative, so a proxy may serve the console under any prefix.
"""

import logging
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader
from starlette.exceptions import HTTPException

from fedforget.protocol import intervals
from fedforget_server.console import wording
from fedforget_server.core.database import now
from fedforget_server.core.problems import OUTAGES, RefusalError, UnauthorizedError
from fedforget_server.erasures.reports import words
from fedforget_server.erasures.reports.steps import is_own_job, what_ran

logger = logging.getLogger(__name__)

PREFIX = "/console"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update(
    count_of=words.count_of,
    protections=words.protections,
    on_screen=wording.on_screen,
    what_ran=what_ran,
    is_own_job=is_own_job,
    interval=intervals.in_words,
)
_templates.globals.update(
    labels=wording.LABELS, grounds=wording.GROUNDS, methods=wording.METHODS, topics=wording.TOPICS
)


def _own_path(request: Request) -> str:
    """As the browser sent it, so that an encoded slash is not taken for a folder."""
    path: str = request.scope["raw_path"].decode("latin-1")
    return path.removeprefix(request.scope.get("root_path", ""))


def _root(request: Request) -> str:
    return "../" * (_own_path(request).count("/") - 1) + "console/"


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    visitor = getattr(request.state, "visitor", None)
    shared = {"root": _root(request), "visitor": visitor, "today": now().date()}
    return HTMLResponse(_templates.get_template(f"{template}.html").render(shared | values), status)


def go_to(request: Request, page: str) -> Response:
    return RedirectResponse(_root(request) + page, 303)


def _to_sign_in(request: Request) -> Response:
    wanted = _own_path(request).removeprefix(f"{PREFIX}/") if request.method == "GET" else ""
    return go_to(request, f"sign-in?{urlencode({'next': wanted})}" if wanted else "sign-in")


class PageRoute(APIRoute):
    """A refusal becomes a page, and the browser keeps no answer."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except UnauthorizedError:
                return _to_sign_in(request)
            except (RefusalError, RequestValidationError, HTTPException) as refusal:
                status, message = wording.explain(refusal)
            except OUTAGES:
                logger.exception("A backing service failed")
                status, message = 503, "The service cannot use its storage just now. Try again."
            return render(request, "error", status, error=message)

        async def with_headers(request: Request) -> Response:
            response = await answer(request)
            for name, value in HEADERS.items():
                response.headers.setdefault(name, value)
            response.headers["Cache-Control"] = "no-store"
            return response

        return with_headers


def page_router(prefix: str = PREFIX) -> APIRouter:
    return APIRouter(prefix=prefix, route_class=PageRoute, include_in_schema=False)
