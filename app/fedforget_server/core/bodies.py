"""Request bodies are read only for a known caller, up to a size, and while they keep coming.

FastAPI reads and parses a JSON body before it runs a route's dependencies. These rules therefore
sit in the ASGI `receive` that it reads from, where no route can forget them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from anyio import BrokenWorkerProcess, CapacityLimiter, to_process
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedforget_server.core import json_check
from fedforget_server.core.backend import Backend
from fedforget_server.core.limits import Allowance, allowance_of
from fedforget_server.core.problems import (
    InvalidError,
    TooSlowError,
    UnavailableError,
    describe_faults,
)
from fedforget_server.core.shares import Shares

SLOWEST_BYTES_A_SECOND = 4096
CHECK_TOKEN_EVERY = 1.0
# Below both, a body holds up the event loop for some 50 ms even if every value in it is wrong.
LARGE_BYTES, LARGE_VALUES = 128 * 2**10, 5000
LARGE_AT_ONCE = 8


class BodyGuard:
    """`admit` applies the access rule of the request's route, if it has one."""

    def __init__(
        self, app: ASGIApp, backend: Backend, admit: Callable[[Request], Awaitable[None]]
    ) -> None:
        self.app, self.backend, self.admit = app, backend, admit
        self.large_bodies = Shares("large bodies", each=1, total=LARGE_AT_ONCE)
        self.one_process = CapacityLimiter(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        async with AsyncExitStack() as until_answered:
            request.state.allowance = Allowance(self.backend, until_answered)
            declared = int(request.headers.get("content-length", 0))
            if declared or "transfer-encoding" in request.headers:
                receive = _Body(self, request, declared).receive
            await self.app(scope, receive, send)


class _Body:
    def __init__(self, guard: BodyGuard, request: Request, declared: int) -> None:
        self._guard, self._request, self._declared = guard, request, declared
        self._allowance, self._backend = allowance_of(request), guard.backend
        self._seconds_left = guard.backend.settings.stall_seconds
        self._received, self._checked_at = 0, time.monotonic()
        self._has_begun = self._has_ended = False

    async def receive(self) -> Message:
        if self._has_ended:  # the caller is only listening for a disconnection
            return await self._request.receive()
        if not self._has_begun:
            self._has_begun = True
            if self._allowance.caller_id is None:
                await self._guard.admit(self._request)
            self._check_size(self._declared)
            if model := _json_model(self._request):
                return await self._checked_json(model)
        return await self._next()

    async def _next(self) -> Message:
        message = await self._in_time()
        self._received += len(message.get("body", b""))
        self._check_size(self._received)
        self._has_ended = not message.get("more_body", False)
        if self._has_ended or time.monotonic() - self._checked_at > CHECK_TOKEN_EVERY:
            await self._backend.look_up(self._allowance.check_token)
            self._checked_at = time.monotonic()
        return message

    async def _in_time(self) -> Message:
        """Waiting uses up time and bytes earn it back, so a trickle runs out as a stall does."""
        began, most = time.monotonic(), self._backend.settings.stall_seconds
        try:
            async with asyncio.timeout(self._seconds_left):
                message = await self._request.receive()
        except TimeoutError:
            raise TooSlowError(
                "body-stalled",
                f"The body stopped for {most:g} seconds, or came at under "
                f"{SLOWEST_BYTES_A_SECOND:,} bytes a second. Nothing was stored.",
                {"Connection": "close"},
            ) from None
        earned = len(message.get("body", b"")) / SLOWEST_BYTES_A_SECOND
        self._seconds_left = min(self._seconds_left - (time.monotonic() - began) + earned, most)
        return message

    def _check_size(self, size: int) -> None:
        if size > (most := self._allowance.most_bytes):
            raise HTTPException(
                413, f"The body is larger than the {most:,} bytes allowed. Nothing was stored."
            )

    async def _checked_json(self, model: type[Any]) -> Message:
        """The whole body. A large one reaches FastAPI only if a child process found it valid."""
        pieces = []
        while not self._has_ended:
            if self._received > LARGE_BYTES:
                await self._allowance.take_turn(self._guard.large_bodies)
            message = await self._next()
            if message["type"] != "http.request":
                return message
            pieces.append(message["body"])
        body = b"".join(pieces)
        pieces.clear()
        if len(body) > LARGE_BYTES or json_check.most_values_in(body) > LARGE_VALUES:
            await self._allowance.take_turn(self._guard.large_bodies)
            try:
                faults = await to_process.run_sync(
                    json_check.first_faults, body, model, limiter=self._guard.one_process
                )
            except BrokenWorkerProcess as error:
                raise UnavailableError("busy", "The body could not be read. Try again.") from error
            if faults:
                raise InvalidError("invalid-input", describe_faults(faults))
        return {"type": "http.request", "body": body, "more_body": False}


def _json_model(request: Request) -> type[Any] | None:
    field = request.scope["route"].body_field
    is_json = field is not None and field.field_info.media_type == "application/json"
    return field.field_info.annotation if is_json else None
