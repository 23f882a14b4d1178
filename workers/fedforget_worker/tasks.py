"""The Celery tasks. They hold the leases, and watch over the processes that compute."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from celery.worker import WorkController
from sqlalchemy.exc import DBAPIError

from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import Lease, helping, lifecycle
from fedforget_worker.compute import ComputeProcess, Failure, Processes, Work

logger = logging.getLogger(__name__)

WATCH_INTERVAL = 0.25
RENEWALS_PER_LEASE = 4
GRACE = 1.0


class Worker:
    """It takes new work only while all its jobs are waiting for sites.

    Such a job keeps its lease and its process, with a thread to watch over them. Its task has
    returned, so Celery delivers the next message.
    """

    def __init__(self, backend: Backend, queues: Sequence[str]) -> None:
        self.backend, self.queues = backend, queues
        self.processes = Processes(backend.settings)
        self._stopping, self._in_a_task = threading.Event(), threading.Lock()
        self._changed = threading.Condition()
        self._is_waiting: dict[Lease, bool] = {}

    def run_jobs(self, model_name: str) -> None:
        """Run a model's next job, if it has one. A message that comes twice does no harm."""
        with self._in_a_task:
            if not self._wait_until_free():
                return
            if lease := lifecycle.claim(self.backend, model_name, self.queues):
                self._note(lease, is_waiting=False)
                threading.Thread(target=self._run, args=[lease], daemon=True).start()
                self._wait_until_free()

    def watch(self, model_name: str) -> None:
        with self._in_a_task:
            if self._wait_until_free():
                self._compute(model_name)  # if it fails, the reconciler asks again

    def help(self, invitation: helping.Invitation) -> None:
        """An invitation that is out of date, or this worker's own, does nothing."""

        def has_ended() -> bool:
            with contextlib.suppress(DBAPIError), self.backend.read() as db:
                return not helping.is_open(db, invitation)
            return False

        with self._in_a_task:
            if not self._wait_until_free() or invitation.lease in self._is_waiting or has_ended():
                return
            with self.backend.read() as db:
                if helping.is_a_job_in_line(db, self.queues):
                    return
            failure = self._compute(replace(invitation, queues=self.queues), has_ended)
            if failure and not has_ended():
                logger.warning("Job %s got no more help: %s", invitation.job_id, failure.message)

    def _compute(self, work: Work, is_needless: Callable[[], bool] = bool) -> Failure | None:
        """For work that holds no lease. Once it is needless, it has a moment to end by itself."""
        try:
            with self.processes.lent() as compute:
                compute.begin(work)
                while not compute.has_ended(WATCH_INTERVAL):
                    if self._stopping.is_set() or (is_needless() and not compute.has_ended(GRACE)):
                        return None
                return compute.failure()
        finally:  # a killed process leaves its copies of records, where no purge reaches
            self.backend.blobs.clear_abandoned_scratch()

    def stop(self) -> None:
        """Returns once each job has been handed back."""
        self.processes.stop_starting()
        with self._changed:
            self._stopping.set()
            self._changed.notify_all()
        with self._in_a_task, self._changed:
            self._changed.wait_for(lambda: not self._is_waiting)
        self.processes.stop()

    def _wait_until_free(self) -> bool:
        """False if the worker is stopping."""
        jobs, most = self._is_waiting.values(), self.backend.settings.max_waiting_jobs
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping.is_set() or (all(jobs) and len(jobs) <= most)
            )
        return not self._stopping.is_set()

    def _note(self, lease: Lease, *, is_waiting: bool) -> None:
        with self._changed:
            if is_waiting and len(self._is_waiting) <= self.backend.settings.max_waiting_jobs:
                self.processes.have_one_ready()
            self._is_waiting[lease] = is_waiting
            self._changed.notify_all()

    def _run(self, lease: Lease) -> None:
        logger.info("Job %s started", lease.job_id)
        try:
            try:
                with self.processes.lent() as compute:
                    self._see_through(lease, compute)
            except lifecycle.LeaseLostError:
                logger.info("Job %s was cancelled, or taken over", lease.job_id)
            self.backend.blobs.clear_abandoned_scratch()
            lifecycle.wake(self.backend, lease.model_name)
            self.backend.blobs.sweep(model_name=lease.model_name)
        except Exception:
            logger.exception("Job %s is left to the reconciler", lease.job_id)
        finally:
            with self._changed:
                del self._is_waiting[lease]
                self._changed.notify_all()

    def _see_through(self, lease: Lease, compute: ComputeProcess) -> None:
        compute.begin(lease)
        renewed_at = time.monotonic()
        while not compute.has_ended(WATCH_INTERVAL):
            if self._stopping.is_set():
                with self.backend.write(lease.model_name) as db:
                    lifecycle.hand_back(db, lease.job(db))
                return
            try:
                with self.backend.read() as db:
                    if lease.is_fulfilled(db):
                        continue
                    is_waiting = bool(lease.job(db).waiting_for)
                self._note(lease, is_waiting=is_waiting)
                since = time.monotonic() - renewed_at
                if since > self.backend.settings.lease_seconds / RENEWALS_PER_LEASE:
                    lifecycle.renew(self.backend, lease)
                    renewed_at = time.monotonic()
            except DBAPIError as error:  # the fence keeps the work safe, so let it go on
                logger.warning("The lease on %s was not renewed: %s", lease.job_id, error.orig)
        if failure := compute.failure():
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
    """A Celery worker in a thread. On the way out, it hands back the jobs that it had."""
    worker, app = Worker(backend, queues), backend.celery
    backend.blobs.clear_abandoned_scratch()

    def run_jobs(model_name: str) -> None:
        worker.run_jobs(model_name)

    def watch(model_name: str) -> None:
        worker.watch(model_name)

    def help_with_a_job(invitation: dict[str, Any]) -> None:
        worker.help(helping.Invitation(**invitation))

    app.task(name=helping.HELP, shared=False)(help_with_a_job)
    app.task(name=lifecycle.RUN_JOBS, shared=False)(run_jobs)
    app.task(name=lifecycle.WATCH, shared=False)(watch)
    app.set_default()  # Celery finds tasks through its current app, which is per thread
    controller = WorkController(
        app=app, pool="solo", concurrency=1, queues=list(queues), quiet=True
    )
    thread = threading.Thread(target=controller.start, name="celery", daemon=True)
    worker.processes.have_one_ready()
    thread.start()
    try:
        yield thread
    finally:
        worker.stop()
