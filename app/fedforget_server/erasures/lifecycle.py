"""A job's states: queued, leased to one worker at a time, finished."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

from kombu.exceptions import OperationalError
from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.errors import FedforgetError
from fedforget.protocol.api.requests import State
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.signals import announce
from fedforget_server.core.storage.blobs import discard
from fedforget_server.erasures.lookup import batch_of, record_events
from fedforget_server.erasures.tables.jobs import LEASED, OPEN, PARKED, Artifact, Job
from fedforget_server.sites import orders

logger = logging.getLogger(__name__)

RUN_JOBS, WATCH = "fedforget.run_jobs", "fedforget.watch"
GPU_QUEUE, CPU_QUEUE = QUEUES = ("fedforget.gpu", "fedforget.cpu")
MOST_TRIES = 5
LONGEST_BACK_OFF = 60


class LeaseLostError(FedforgetError):
    """The job was cancelled, or handed to another worker."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    fence: int
    model_name: str
    is_a_check: bool = False

    def job(self, db: Session) -> Job:
        """The job, if this is still its lease. Every write that a worker makes starts here."""
        job = db.scalars(select(Job).filter_by(id=self.job_id)).one()
        if job.fence != self.fence or job.state not in LEASED:
            raise LeaseLostError(f"Job {self.job_id} is no longer this worker's.")
        return job

    def is_fulfilled(self, db: Session) -> bool:
        job = db.scalar(select(Job).filter_by(id=self.job_id, fence=self.fence))
        return job is not None and (job.state == "succeeded" or job.is_parked)


def drill_topic(model_name: str) -> str:
    return f"{model_name}/"


def wake(backend: Backend, model_name: str) -> None:
    """Call after the commit. If the message is lost, the reconciler sends another."""
    with backend.read() as db:
        job = next_in_line(db, model_name)
    if job is not None:
        send(backend, RUN_JOBS, model_name, job.queue)


def send(backend: Backend, task: str, argument: object, queue: str, expires: float = 600) -> None:
    try:
        backend.celery.send_task(task, [argument], queue=queue, expires=expires)
    except OperationalError:
        logger.warning("The broker is not available; the job stays queued.")


def has_open_job(db: Session, model_name: str) -> bool:
    """Whether sites may be asked to work. They are not while the pipeline retrains."""
    job = _first_open(db, model_name)
    return job is not None and not job.is_parked


def request_waiting_for_a_run(db: Session, model_name: str) -> str | None:
    job = _first_open(db, model_name)
    return job.request_id if job and job.is_parked else None


def _first_open(db: Session, model_name: str) -> Job | None:
    """One job runs for a model at a time, in the order that they were queued.

    One whose scheduled time comes does not get ahead of one that has begun.
    """
    is_due = Job.scheduled_for.is_(None) | (Job.scheduled_for <= now())
    in_line = select(Job).filter_by(model_name=model_name).where(Job.state.in_(OPEN), is_due)
    return db.scalars(in_line.order_by(Job.started_at.is_(None), Job.position).limit(1)).first()


def next_in_line(db: Session, model_name: str) -> Job | None:
    job = _first_open(db, model_name)
    return job if job and job.state == "queued" and job.deadline <= now() else None


def claim(backend: Backend, model_name: str, queues: Collection[str] = QUEUES) -> Lease | None:
    with backend.write(model_name) as db:
        job = next_in_line(db, model_name)
        if job is None or job.queue not in queues:
            return None
        job.state, job.fence, job.tries = "running", job.fence + 1, job.tries + 1
        job.started_at, job.scheduled_for = job.started_at or now(), None
        job.deadline = now() + timedelta(seconds=backend.settings.lease_seconds)
        _record(db, job, "job.started", attempt=job.tries)
        return Lease(job.id, job.fence, model_name, is_a_check=job.request_id is None)


def _record(db: Session, job: Job, action: str, **details: int) -> None:
    record_events(db, log.SERVICE, action, batch_of(db, job), lambda _: {"job": job.id, **details})


def renew(backend: Backend, lease: Lease) -> None:
    with backend.write(lease.model_name) as db:
        if not (job := lease.job(db)).is_parked:
            job.deadline = now() + timedelta(seconds=backend.settings.lease_seconds)


def record_failure(
    backend: Backend, lease: Lease, cause: str, *, may_pass: bool, lacked_memory: bool
) -> None:
    with backend.write(lease.model_name) as db:
        job = lease.job(db)
        job.memory_failures += lacked_memory
        (retry_later if may_pass else fail)(db, job, cause)


def hand_back(db: Session, job: Job) -> None:
    """For a worker that is shutting down. It does not count as a try."""
    job.tries -= 1
    _requeue(db, job, 0)


def park(db: Session, job: Job) -> None:
    """The worker is done with it for now. It keeps its place at the front of its model's line."""
    job.state, job.stage, job.waiting_for, job.tries = "waiting", PARKED, [], 0
    announce(db, job.request_id or "")


def resume(db: Session, job: Job) -> None:
    job.stage = None
    _requeue(db, job, 0)


def retry_later(db: Session, job: Job, cause: str) -> None:
    if job.tries >= MOST_TRIES:
        fail(db, job, f"{cause} It was tried {job.tries} times.")
    else:
        _requeue(db, job, min(4 ** (job.tries - 1) - 1, LONGEST_BACK_OFF))


def _requeue(db: Session, job: Job, seconds: float) -> None:
    job.state, job.waiting_for = "queued", []
    job.deadline = now() + timedelta(seconds=seconds)
    orders.withdraw_work(db, job.id)


def fail(db: Session, job: Job, error: str) -> None:
    job.error = error
    finish(db, job, "failed")
    _record(db, job, "job.failed")


def finish(db: Session, job: Job, state: State) -> None:
    """What sites sent goes with the job. A failed job's progress stays until another succeeds."""
    job.state, job.stage, job.waiting_for, job.finished_at = state, None, [], now()
    announce(db, job.id if job.request_id else drill_topic(job.model_name))
    orders.withdraw_work(db, job.id)
    goes, is_progress = Artifact.job_id == job.id, Artifact.kind == "progress"
    if state == "failed":
        goes &= ~is_progress
    elif state == "succeeded" and job.request_id:
        goes |= is_progress
    for artifact in db.scalars(select(Artifact).filter_by(model_name=job.model_name).where(goes)):
        discard(artifact.blob)
        db.delete(artifact)
