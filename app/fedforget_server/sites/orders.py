"""The coordinator's side of a remote site: who has one, and the work that waits for it."""

from dataclasses import replace
from datetime import timedelta

from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from fedforget.protocol.orders import Order, TrainingOrder
from fedforget_server.access.tokens import live_tokens
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import NotFoundError
from fedforget_server.core.storage.blobs import discard
from fedforget_server.registry import clients, exclusions
from fedforget_server.sites.tables import SiteWork

ORDER: TypeAdapter[Order] = TypeAdapter(Order)
SEEN_PRECISION = timedelta(seconds=1)


def remote_clients(db: Session, model_name: str) -> set[str]:
    tokens = db.scalars(live_tokens().filter_by(role="site"))
    return {token.client for token in tokens if token.client and token.models == [model_name]}


def note_contact(backend: Backend, model_name: str, client: str) -> None:
    """A job goes on waiting for a site that is slow, as long as its agent is heard from."""
    with backend.read() as db:
        seen_at = clients.require(db, model_name, [client])[0].agent_seen_at
    if seen_at is None or now() - seen_at > SEEN_PRECISION:
        with backend.write(model_name) as db:
            clients.require(db, model_name, [client])[0].agent_seen_at = now()


def work_topic(model_name: str, client: str) -> str:
    return f"{model_name}/{client}"


def next_work(db: Session, model_name: str, client: str) -> SiteWork | None:
    waiting = select(SiteWork).filter_by(model_name=model_name, client=client, answered=False)
    return db.scalar(waiting.options(undefer(SiteWork.order)).order_by(SiteWork.position).limit(1))


def get_work(db: Session, work_id: str, model_name: str, client: str) -> SiteWork:
    work = db.scalar(select(SiteWork).filter_by(id=work_id, model_name=model_name, client=client))
    if work is None:
        raise NotFoundError("unknown-work", f'This site has no work "{work_id}" any more.')
    return work


def remove(db: Session, work: SiteWork) -> None:
    discard(work.tensors)
    db.delete(work)


def withdraw_work(db: Session, job_id: str) -> None:
    for work in db.scalars(select(SiteWork).filter_by(job_id=job_id)):
        remove(db, work)


def as_of_now(db: Session, work: SiteWork) -> Order:
    """An order that waited for its agent also leaves out what was excluded meanwhile."""
    order = ORDER.validate_python(work.order)
    if not isinstance(order, TrainingOrder):
        return order
    in_force = exclusions.in_force(db, work.model_name, work.client)
    newer = exclusions.combined(row for row in in_force if row.since > work.created_at)
    return replace(order, exclude=order.exclude | newer.at(work.client))
