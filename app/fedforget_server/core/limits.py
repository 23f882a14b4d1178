"""A cap on request bodies, applied before they are read."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BODY_LIMIT = "body_limit"


class BodyLimit:
    """Holds every body to `most` bytes. A route that streams sets its own limit in the state."""

    def __init__(self, app: ASGIApp, most: int) -> None:
        self.app, self.most = app, most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        state = scope.setdefault("state", {})
        declared = int(Headers(scope=scope).get("content-length", 0))
        received = 0

        def check(size: int) -> None:
            most = state.get(BODY_LIMIT, self.most)
            if size > most:
                raise HTTPException(
                    413, f"The body is larger than the {most:,} bytes allowed. Nothing was stored."
                )

        async def limited() -> Message:
            nonlocal received
            check(declared)
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        await self.app(scope, limited, send)
