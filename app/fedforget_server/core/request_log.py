"""An id for each HTTP request, and one log line about it."""

import logging
import re
import secrets
import time
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        this_id = given if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", given) else secrets.token_hex(8)
        request_id.set(this_id)
        began = time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-ID"] = this_id
                # The route's pattern: the path and the query hold clients' names.
                route = getattr(scope.get("route"), "path", "-")
                fields = {
                    "status": message["status"],
                    "milliseconds": round(1000 * (time.perf_counter() - began), 1),
                }
                logger.info("%s %s", scope["method"], route, extra={"fields": fields})
            await send(message)

        await self.app(scope, receive, noting)
