"""What one HTTP call may use. It starts with little, and gets more once its token is known."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from fastapi import Request

from fedforget_server.core.backend import Backend
from fedforget_server.core.shares import Shares

ANONYMOUS_BYTES = 4096  # enough for the sign-in form


@dataclass
class Allowance:
    backend: Backend
    until_answered: AsyncExitStack
    most_bytes: int = ANONYMOUS_BYTES
    caller_id: str | None = None
    check_token: Callable[[], object] = lambda: None  # raises once the token has been revoked
    _turns: set[Shares] = field(default_factory=set)

    def grant(self, caller_id: str, check_token: Callable[[], object]) -> None:
        self.caller_id, self.check_token = caller_id, check_token
        self.most_bytes = self.backend.settings.max_json_bytes

    async def take_turn(self, shares: Shares) -> None:
        """The turn lasts until the answer has been sent."""
        if self.caller_id and shares not in self._turns:
            self._turns.add(shares)
            if await self.until_answered.enter_async_context(shares.turn(self.caller_id)):
                await self.backend.look_up(self.check_token)


def allowance_of(request: Request) -> Allowance:
    allowance: Allowance = request.state.allowance
    return allowance
