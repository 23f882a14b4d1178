"""All of the console's pages."""

from fastapi import APIRouter

from fedforget_server.console import (
    form_routes,
    log_routes,
    model_routes,
    request_routes,
    session_routes,
)

router = APIRouter()
for part in (session_routes, request_routes, form_routes, model_routes, log_routes):
    router.include_router(part.router)
