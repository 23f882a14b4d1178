"""Each token's share of something scarce, so that no token can use it all."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from fedforget_server.core.problems import TooManyError

MOST_IN_LINE = 256  # for one token. Waiting takes no thread, but it does take a socket


class Shares:
    """A call beyond its token's share waits for a turn. For the event loop only."""

    def __init__(self, what: str, each: int, total: int) -> None:
        self._what, self._each, self._total = what, each, asyncio.Semaphore(total)
        self._by_caller: dict[str, asyncio.Semaphore] = {}
        self._in_line = Counter[str]()

    @contextlib.asynccontextmanager
    async def turn(self, caller_id: str) -> AsyncIterator[bool]:
        """Yields whether it had to wait."""
        if self._in_line[caller_id] >= MOST_IN_LINE:
            raise TooManyError(
                "too-many-at-once",
                f"This token already has {MOST_IN_LINE} {self._what} under way or waiting.",
                {"Retry-After": "1"},
            )
        own = self._by_caller.setdefault(caller_id, asyncio.Semaphore(self._each))
        has_to_wait = own.locked() or self._total.locked()
        self._in_line[caller_id] += 1
        try:
            async with own, self._total:
                yield has_to_wait
        finally:
            self._in_line[caller_id] -= 1
            if not self._in_line[caller_id]:
                del self._in_line[caller_id], self._by_caller[caller_id]
