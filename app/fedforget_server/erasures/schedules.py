"""When a model's waiting requests run, if not at once."""

from datetime import UTC, date, datetime, time, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.protocol.api.models import Schedule
from fedforget_server import log
from fedforget_server.core.database import now
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Model

TIME_TO_FINISH = timedelta(days=7)  # before a deadline: for the job, the promotion and the purge


def _next_turn(model: Model) -> datetime | None:
    if not (model.schedule_seconds and model.schedule_since):
        return None
    every = timedelta(seconds=model.schedule_seconds)
    return model.schedule_since + every * ((now() - model.schedule_since) // every + 1)


def start_for(model: Model, due_on: date) -> datetime | None:
    """None means at once."""
    turn = _next_turn(model)
    return turn and min(turn, datetime.combine(due_on, time(), UTC) - TIME_TO_FINISH)


def _gathering(db: Session, model_name: str) -> list[Job]:
    queued = select(Job).filter_by(model_name=model_name, state="queued")
    return list(db.scalars(queued.where(Job.scheduled_for > now())))


def present(db: Session, model: Model) -> Schedule | None:
    if not (model.schedule_seconds and (turn := _next_turn(model))):
        return None
    jobs = _gathering(db, model.name)
    return Schedule(
        every_seconds=model.schedule_seconds,
        next_run_at=min((job.scheduled_for or turn for job in jobs), default=turn),
        waiting=sum(job.batch_size for job in jobs),
    )


def change(db: Session, model: Model, seconds: int | None, actor: str) -> None:
    """The requests that are waiting follow it. Setting the same interval again puts nothing off."""
    if seconds == model.schedule_seconds:
        return
    model.schedule_seconds, model.schedule_since = seconds, now() if seconds else None
    for job in _gathering(db, model.name):
        first_due = db.scalars(select(func.min(UnlearnRequest.due_on)).filter_by(job_id=job.id))
        job.scheduled_for = start_for(model, first_due.one())
    log.record(db, actor, "model.schedule-set", model=model.name, every_seconds=seconds)
