"""Long polling that holds neither a thread nor a connection while it waits."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Annotated

from fastapi import Query

from fedforget_server.core.backend import Backend
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER

Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for it.")]


async def poll[Value](
    backend: Backend,
    topic: str,
    look: Callable[[], Value],
    is_ready: Callable[[Value], bool],
    wait: float,
) -> Value:
    if not wait:
        return await backend.look_up(look)
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    deadline = loop.time() + wait
    with backend.signals.listening(topic, lambda: loop.call_soon_threadsafe(changed.set)):
        while not is_ready(value := await backend.look_up(look)):
            if (left := deadline - loop.time()) <= 0:
                break
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), min(left, LOOK_ANYWAY_AFTER))
            changed.clear()
    return value
