"""Long polling that holds neither a thread nor a connection while it waits."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

from fastapi import Query
from fastapi.concurrency import run_in_threadpool

Value = TypeVar("Value")

Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for it.")]


def pauses(seconds: float) -> Iterator[float]:
    """Pauses that fill `seconds`. Each is a tenth of the wait so far, so little is overslept."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield min(max(waited / 10, 0.01), 0.5, seconds - waited)


async def poll(look: Callable[[], Value], is_ready: Callable[[Value], bool], wait: float) -> Value:
    value = await run_in_threadpool(look)
    for pause in pauses(wait):
        if is_ready(value):
            break
        await asyncio.sleep(pause)
        value = await run_in_threadpool(look)
    return value
