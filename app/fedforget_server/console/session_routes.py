"""Signing in and out."""

import re
from typing import Annotated

from fastapi import Form, Request, Response

from fedforget_server.access import sessions
from fedforget_server.access.callers import READERS
from fedforget_server.console import pages, wording
from fedforget_server.console.visitors import COOKIE, Reading, check_same_site
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.problems import RefusalError

router = pages.page_router()

# Signing in may lead on to one of these pages, and so never to another site or to a download.
RETURNS_TO = re.compile(r"(requests|models|log|new|tokens)(/[A-Za-z0-9][\w.-]*)?", re.ASCII)


@router.get("/sign-in")
def sign_in_page(request: Request) -> Response:
    return pages.render(request, "sign_in")


@router.post("/sign-in")
def sign_in(request: Request, backend: BackendDep, token: Annotated[str, Form()] = "") -> Response:
    check_same_site(request)
    try:
        caller = READERS.admit(backend, token.strip())
    except RefusalError as refusal:
        status, message = wording.explain(refusal)
        return pages.render(request, "sign_in", status, error=message)
    if earlier := request.cookies.get(COOKIE):
        sessions.end(backend, earlier)
    wanted = request.query_params.get("next", "")
    response = pages.go_to(request, wanted if RETURNS_TO.fullmatch(wanted) else "requests")
    secret = sessions.begin(backend, caller, token.strip())
    _set_cookie(request, response, secret, int(sessions.LIFETIME.total_seconds()))
    return response


@router.post("/sign-out")
def sign_out(visitor: Reading, backend: BackendDep) -> Response:
    sessions.end(backend, visitor.request.cookies[COOKIE])
    response = visitor.go_to("sign-in")
    _set_cookie(visitor.request, response, "", 0)
    return response


def _set_cookie(request: Request, response: Response, secret: str, seconds: int) -> None:
    """With no path, the browser keeps it to the console's folder, whatever a proxy calls that."""
    is_https = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, secret, seconds, path=None, secure=is_https, httponly=True, samesite="strict"
    )
