"""What a running job tells those who watch it."""

import time
from collections.abc import Sequence

from fedforget_server.core.backend import Backend
from fedforget_server.erasures.lifecycle import Lease

EVERY = 0.5

# Where each stage lies on the way from 0 to 1, by the start of its name.
SPANS = {
    "loading": (0.0, 0.02),
    "training the generator": (0.02, 0.2),
    "ascending": (0.2, 0.3),
    "dampening": (0.02, 0.3),
    "recovering": (0.3, 0.5),
    "retraining": (0.02, 0.5),
    "auditing: training a reference": (0.5, 0.75),
    "auditing: training on": (0.75, 0.9),
    "auditing: scoring": (0.9, 0.98),
    "publishing": (0.98, 1.0),
}


class ProgressReporter:
    def __init__(self, backend: Backend, lease: Lease) -> None:
        self._backend, self._lease = backend, lease
        self._stage, self._written_at = "", 0.0
        self._waiting_for: list[str] = []

    def report(self, stage: str, done: float) -> None:
        if stage == self._stage and time.monotonic() - self._written_at < EVERY:
            return
        start, end = next(span for name, span in SPANS.items() if stage.startswith(name))
        with self._backend.write() as db:
            job = self._lease.job(db)
            job.stage, job.progress = stage, max(job.progress, start + done * (end - start))
        self._stage, self._written_at = stage, time.monotonic()

    def wait_for(self, clients: Sequence[str]) -> None:
        if list(clients) != self._waiting_for:
            self._waiting_for = list(clients)
            with self._backend.write() as db:
                job = self._lease.job(db)
                job.state, job.waiting_for = "waiting" if clients else "running", self._waiting_for
