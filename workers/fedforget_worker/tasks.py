"""The Celery task. It holds the lease and watches over the process that computes."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from celery.worker import WorkController
from sqlalchemy.exc import DBAPIError

from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import Lease, lifecycle
from fedforget_worker.compute import ComputeProcess, Failure

logger = logging.getLogger(__name__)

WATCH_INTERVAL = 0.25
RENEWALS_PER_LEASE = 4


class Worker:
    def __init__(self, backend: Backend, queues: Sequence[str]) -> None:
        self.backend, self.queues = backend, queues
        self.compute = ComputeProcess(backend.settings)
        self.stopping, self.busy = threading.Event(), threading.Lock()

    def run_jobs(self, model_name: str) -> None:
        """Run a model's next job, if it has one. A message that comes twice does no harm."""
        with self.busy:
            if self.stopping.is_set():
                return
            lease = lifecycle.claim(self.backend, model_name, self.queues)
            if lease is None:
                return
            logger.info("Job %s started", lease.job_id)
            try:
                self._see_through(lease)
            except lifecycle.LeaseLostError:
                logger.info("Job %s was cancelled, or taken over", lease.job_id)
            finally:
                self.compute.stop_if_busy(restart=not self.stopping.is_set())
                self.backend.blobs.clear_abandoned_scratch()
        self.backend.blobs.sweep()
        lifecycle.wake(self.backend, model_name)

    def watch(self, model_name: str) -> None:
        with self.busy:
            if self.stopping.is_set():
                return
            self.compute.begin(model_name)
            while not self.stopping.is_set():
                if self.compute.has_ended(WATCH_INTERVAL):
                    self.compute.failure()  # the reconciler asks again
                    break
            self.compute.stop_if_busy(restart=not self.stopping.is_set())

    def _see_through(self, lease: Lease) -> None:
        self.compute.begin(lease)
        renewed_at = time.monotonic()
        while not self.compute.has_ended(WATCH_INTERVAL):
            if self.stopping.is_set():
                with self.backend.write() as db:
                    lifecycle.hand_back(db, lease.job(db))
                return
            try:
                with self.backend.read() as db:
                    if lease.is_fulfilled(db):
                        continue
                    lease.job(db)
                since = time.monotonic() - renewed_at
                if since > self.backend.settings.lease_seconds / RENEWALS_PER_LEASE:
                    lifecycle.renew(self.backend, lease)
                    renewed_at = time.monotonic()
            except DBAPIError as error:  # the fence keeps the work safe, so let it go on
                logger.warning("The lease on %s was not renewed: %s", lease.job_id, error.orig)
        if failure := self.compute.failure():
            record_failure(self.backend, lease, failure)


def record_failure(backend: Backend, lease: Lease, failure: Failure) -> None:
    lifecycle.record_failure(
        backend,
        lease,
        failure.message,
        may_pass=failure.may_pass,
        lacked_memory=failure.lacked_memory,
    )


@contextlib.contextmanager
def running(
    backend: Backend, queues: Sequence[str] = lifecycle.QUEUES
) -> Iterator[threading.Thread]:
    """A Celery worker in a thread. On the way out, it hands back the job that it was running."""
    worker, app = Worker(backend, queues), backend.celery

    def run_jobs(model_name: str) -> None:
        worker.run_jobs(model_name)

    def watch(model_name: str) -> None:
        worker.watch(model_name)

    app.task(name=lifecycle.RUN_JOBS, shared=False)(run_jobs)
    app.task(name=lifecycle.WATCH, shared=False)(watch)
    app.set_default()  # Celery finds tasks through its current app, which is per thread
    controller = WorkController(
        app=app, pool="solo", concurrency=1, queues=list(queues), quiet=True
    )
    thread = threading.Thread(target=controller.start, name="celery", daemon=True)
    worker.compute.start()
    thread.start()
    try:
        yield thread
    finally:
        worker.stopping.set()
        with worker.busy:
            worker.compute.stop()
