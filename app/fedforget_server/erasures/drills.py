"""A check of whether a model is ready for an erasure. It is a job that belongs to no request."""

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from fedforget.protocol.api.drills import CheckIn, CheckOut
from fedforget_server import log
from fedforget_server.core.database import new_id
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.tables.jobs import OPEN, Job
from fedforget_server.registry.models import head_id
from fedforget_server.registry.tables.models import Model


def latest(db: Session, model_name: str) -> CheckOut | None:
    checks = (
        select(Job).filter_by(model_name=model_name, request_id=None).options(undefer(Job.check))
    )
    job = db.scalar(checks.order_by(Job.position.desc()).limit(1))
    if job is None:
        return None
    found = (
        job.check if job.state == "succeeded" else {"ready": None if job.state in OPEN else False}
    )
    about = {"id": job.id, "model": model_name, "state": job.state, "created_at": job.created_at}
    return CheckOut.model_validate({**(found or {}), **about, "error": job.error})


def begin(db: Session, model: Model, body: CheckIn, actor: str) -> None:
    """One that is already under way will do."""
    head_id(model)
    if (last := latest(db, model.name)) and last.state in OPEN:
        return
    job = Job(
        id=new_id("job"), model_name=model.name, queue=lifecycle.GPU_QUEUE, check=body.model_dump()
    )
    db.add(job)
    log.record(db, actor, "model.check-started", model=model.name, job=job.id)
