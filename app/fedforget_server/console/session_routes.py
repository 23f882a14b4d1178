"""Signing in and out, and the files that pages load."""

from importlib.resources import files
from typing import Annotated

from fastapi import Form, Request, Response

from fedforget_server.access.callers import READERS
from fedforget_server.console import pages
from fedforget_server.console.pages import COOKIE, Reading
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.problems import RefusalError
from fedforget_server.erasures.reports.page import STYLE

router = pages.page_router()

STATIC = files(__package__) / "static"
SESSION_SECONDS = 8 * 3600


@router.get("/console/sign-in")
def sign_in_page() -> Response:
    return pages.render("sign_in")


@router.post("/console/sign-in")
def sign_in(request: Request, backend: BackendDep, token: Annotated[str, Form()] = "") -> Response:
    pages.check_same_site(request)
    try:
        READERS.admit(backend, token.strip())
    except RefusalError as refusal:
        return pages.render("sign_in", refusal.status, error=str(refusal))
    response, is_https = pages.go_to("/"), request.url.scheme == "https"
    response.set_cookie(
        COOKIE, token.strip(), SESSION_SECONDS, secure=is_https, httponly=True, samesite="strict"
    )
    return response


@router.post("/console/sign-out")
def sign_out(_: Reading) -> Response:
    response = pages.go_to("/console/sign-in")
    response.delete_cookie(COOKIE)
    return response


@router.get("/console/style.css")
def style() -> Response:
    return Response(STYLE + (STATIC / "console.css").read_text("utf-8"), media_type="text/css")


@router.get("/console/live.js")
def script() -> Response:
    return Response((STATIC / "live.js").read_bytes(), media_type="text/javascript")
