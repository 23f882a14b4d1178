"""The files that pages load."""

from importlib.resources import files

from fastapi import Response

from fedforget_server.console import pages
from fedforget_server.erasures.reports.page import STYLE

router = pages.page_router()

STATIC = files(__package__) / "static"


@router.get("/style.css")
def style() -> Response:
    return Response(STYLE + (STATIC / "console.css").read_text("utf-8"), media_type="text/css")


@router.get("/console.js")
def script() -> Response:
    return Response((STATIC / "console.js").read_bytes(), media_type="text/javascript")
