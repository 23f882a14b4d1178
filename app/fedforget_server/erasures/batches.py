"""Which job carries a request. Those that wait for the same retraining share one."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.evidence.digests import json_sha256
from fedforget_server.core.database import new_id
from fedforget_server.core.signals import announce
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.tables.jobs import OPEN, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest


def key_of(request: UnlearnRequest) -> str:
    return json_sha256([request.method, request.parameters])


def enqueue(
    db: Session,
    requests: Sequence[UnlearnRequest],
    queue: str,
    key: str | None,
    start: datetime | None = None,
) -> Job:
    """Add them to the job with this key that has not started, or else to a new one.

    It then starts no later than `start`, where None means at once.
    """
    waiting = select(Job).filter_by(
        model_name=requests[0].model_name, state="queued", batch_key=key, started_at=None
    )
    if key and (job := db.scalar(waiting.order_by(Job.position).limit(1))):
        job.scheduled_for = start and job.scheduled_for and min(start, job.scheduled_for)
        job.queue = queue
    else:
        job = _new_job(db, requests[0], queue)
        job.batch_key, job.scheduled_for = key, start
    move(db, requests, job)
    return job


def split_off(db: Session, request: UnlearnRequest) -> Job:
    """Give it a job of its own, which the caller ends. The rest of its batch goes on."""
    if request.job.batch_size > 1:
        move(db, [request], _new_job(db, request, request.job.queue))
    return request.job


def _new_job(db: Session, first: UnlearnRequest, queue: str) -> Job:
    db.flush()
    db.add(
        job := Job(id=new_id("job"), request_id=first.id, model_name=first.model_name, queue=queue)
    )
    db.flush()
    return job


def move(db: Session, requests: Sequence[UnlearnRequest], job: Job) -> None:
    """An open job that is left with no request is cancelled."""
    moving, left = [each for each in requests if each.job_id != job.id], set[Job]()
    for request in moving:
        if request.job_id:
            left.add(request.job)
            request.job.batch_size -= 1
        request.job_id = job.id
    job.batch_size += len(moving)
    db.flush()
    for request in moving:
        db.expire(request, ["job", "report"])
    for old in left:
        announce(db, old.id)
        staying = select(UnlearnRequest.id).filter_by(job_id=old.id)
        if first := db.scalar(staying.order_by(UnlearnRequest.position).limit(1)):
            old.request_id = first
        elif old.state in OPEN:
            lifecycle.finish(db, old, "cancelled")
