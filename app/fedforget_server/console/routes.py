"""All of the console's pages."""

from fastapi import APIRouter, Request, Response

from fedforget_server.console import (
    action_routes,
    backlog_routes,
    case_routes,
    form_routes,
    list_routes,
    log_routes,
    model_routes,
    pages,
    session_routes,
    static_routes,
    token_routes,
)
from fedforget_server.console.visitors import Reading
from fedforget_server.core.problems import NotFoundError

entrances = pages.page_router(prefix="")


@entrances.get("/")
@entrances.get(pages.PREFIX)
@entrances.get(f"{pages.PREFIX}/")
def home(request: Request) -> Response:
    return pages.go_to(request, "requests")


@entrances.get(pages.PREFIX + "/{path:path}")
def no_such_page(_: Reading) -> Response:
    raise NotFoundError("unknown-page", "There is no page at this address.")


router = APIRouter()
for part in (
    *(session_routes, static_routes, list_routes, form_routes, case_routes, action_routes),
    *(backlog_routes, model_routes, log_routes, token_routes),
):
    router.include_router(part.router)
router.include_router(entrances)
