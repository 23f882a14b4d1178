"""Puts right what a crash left: lapsed leases, lost messages, objects that nothing uses.

It also has each new head searched for relearning.
"""

import time

from sqlalchemy import select

from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.erasures import lifecycle, relearning
from fedforget_server.erasures.tables.jobs import LEASED, PARKED, Job
from fedforget_server.sites import questions

RESEND_AFTER = 5.0


def reclaim(backend: Backend, *, every_lease: bool = False) -> None:
    """`every_lease` is for a process that knows that no other worker exists."""
    lapsed = select(Job).where(Job.state.in_(LEASED), Job.stage.is_distinct_from(PARKED))
    if not every_lease:
        lapsed = lapsed.where(Job.deadline < now())
    with backend.read() as db:
        if db.scalars(lapsed).first() is None:
            return
    with backend.write() as db:
        for job in db.scalars(lapsed).all():
            lifecycle.retry_later(db, job, "Its worker stopped answering.")


class Reconciler:
    """Any number of replicas may each run one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sent_at: dict[tuple[str, str, str], float] = {}

    def __call__(self) -> None:
        backend = self._backend
        reclaim(backend)
        with backend.read() as db:
            waiting = db.scalars(select(Job.model_name).filter_by(state="queued").distinct()).all()
            ready = filter(None, (lifecycle.next_in_line(db, name) for name in waiting))
            due = [(lifecycle.RUN_JOBS, job.model_name, job.queue) for job in ready]
            due += [
                (lifecycle.WATCH, n, lifecycle.GPU_QUEUE) for n in relearning.models_to_watch(db)
            ]
        self._sent_at = {message: self._sent_at.get(message, 0) for message in due}
        for message, last in self._sent_at.items():
            if time.monotonic() - last > RESEND_AFTER:
                lifecycle.send(backend, *message)
                self._sent_at[message] = time.monotonic()
        questions.drop_abandoned(backend)
        backend.blobs.clear_abandoned_scratch()
        backend.blobs.sweep()
