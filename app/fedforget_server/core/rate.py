"""A limit on each token's rate of requests, at each replica."""

import threading
import time

from fedforget_server.core.problems import TooManyError

BURST_SECONDS = 10


class RateLimit:
    def __init__(self, per_second: float) -> None:
        self.per_second, self._lock = per_second, threading.Lock()
        self._paid_up_at: dict[str, float] = {}

    def admit(self, caller_id: str) -> None:
        with self._lock:
            moment = time.monotonic()
            paid_up_at = max(self._paid_up_at.get(caller_id, 0), moment) + 1 / self.per_second
            if paid_up_at - moment > BURST_SECONDS:
                raise TooManyError(
                    "rate-limited",
                    f"This token is over its {self.per_second:g} requests a second.",
                    {"Retry-After": "1"},
                )
            self._paid_up_at[caller_id] = paid_up_at
