"""Puts right what a crash left: lapsed leases, lost messages, objects that nothing uses."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from sqlalchemy import select

from fedforget_server.backend import Backend
from fedforget_server.database import now
from fedforget_server.jobs import lifecycle
from fedforget_server.jobs.tables import LEASED, Job

logger = logging.getLogger(__name__)

INTERVAL = 1.0
RESEND_AFTER = 5.0


def reclaim(backend: Backend, *, every_lease: bool = False) -> None:
    """`every_lease` is for a process that knows that no other worker exists."""
    lapsed = select(Job).where(Job.state.in_(LEASED))
    if not every_lease:
        lapsed = lapsed.where(Job.deadline < now())
    with backend.read() as db:
        if db.scalars(lapsed).first() is None:
            return
    with backend.write() as db:
        for job in db.scalars(lapsed).all():
            lifecycle.retry_later(db, job, "Its worker stopped answering.")


def _models_with_work(backend: Backend) -> list[str]:
    with backend.read() as db:
        waiting = db.scalars(select(Job.model_name).filter_by(state="queued").distinct()).all()
        return [name for name in waiting if lifecycle.next_in_line(db, name)]


@contextlib.contextmanager
def running(backend: Backend) -> Iterator[None]:
    """In a thread. Any number of replicas may each run one."""
    stop = threading.Event()

    def reconcile() -> None:
        sent_at: dict[str, float] = {}
        while not stop.wait(INTERVAL):
            try:
                reclaim(backend)
                sent_at = {name: sent_at.get(name, 0) for name in _models_with_work(backend)}
                for name, last in sent_at.items():
                    if time.monotonic() - last > RESEND_AFTER:
                        lifecycle.wake(backend, name)
                        sent_at[name] = time.monotonic()
                backend.blobs.sweep()
                backend.blobs.clear_abandoned_scratch()
            except Exception as error:  # it has to outlive any outage
                logger.warning("Reconciling failed, and will be tried again: %s", error)

    thread = threading.Thread(target=reconcile, name="reconciler", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(5)
