"""The coordinator's side of a remote site: who has one, and the work that waits for it."""

import math
import time
from dataclasses import replace

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, bindparam, select, update
from sqlalchemy.orm import Session, undefer

from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.orders import Order, TrainingOrder
from fedforget_server.access.tokens import live_tokens
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import NotFoundError
from fedforget_server.core.signals import announce
from fedforget_server.core.storage.blobs import Blob, discard, keep
from fedforget_server.registry import exclusions
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Client
from fedforget_server.sites.tables import JobHelper, SiteWork

ORDER: TypeAdapter[Order] = TypeAdapter(Order)
SEEN_PRECISION = 1.0  # seconds

# Built once: building a statement takes longer than running it, and each order runs these.
_OF_A_SITE = select(SiteWork).filter_by(
    model_name=bindparam("model_name"), client=bindparam("client"), helper_id=None
)
_WORK = _OF_A_SITE.filter_by(id=bindparam("id"))
_NEXT_WORK = (
    _OF_A_SITE.filter_by(answered=False)
    .options(undefer(SiteWork.order))
    .order_by(SiteWork.position)
    .limit(1)
)
_EXCLUDED_SINCE = select(Exclusion).where(
    Exclusion.model_name == bindparam("model_name"),
    Exclusion.lifted.is_(None),
    Exclusion.since > bindparam("since"),
)

_noted_at: dict[tuple[str, str], float] = {}


def remote_clients(db: Session, model_name: str) -> set[str]:
    tokens = db.scalars(live_tokens().filter_by(role="site"))
    return {token.client for token in tokens if token.client and token.models == [model_name]}


def is_contact_due(model_name: str, client: str) -> bool:
    """True once in a while for each site, so that most of an agent's calls write nothing."""
    moment = time.monotonic()
    if is_due := moment - _noted_at.get((model_name, client), -math.inf) > SEEN_PRECISION:
        _noted_at[model_name, client] = moment
    return is_due


def note_contact(backend: Backend, model_name: str, client: str) -> None:
    """A job goes on waiting for a site that is slow, as long as its agent is heard from."""
    own = update(Client).filter_by(model_name=model_name, name=client)
    with backend.write(model_name) as db:
        db.connection().execute(own.values(agent_seen_at=now()))


def work_topic(model_name: str, client: str) -> str:
    return f"{model_name}/{client}"


def next_work(db: Session, model_name: str, client: str) -> SiteWork | None:
    return db.scalar(_NEXT_WORK, {"model_name": model_name, "client": client})


def get_work(db: Session, work_id: str, model_name: str, client: str) -> SiteWork:
    work = db.scalar(_WORK, {"id": work_id, "model_name": model_name, "client": client})
    if work is None:
        raise NotFoundError("unknown-work", f'This site has no work "{work_id}" any more.')
    return work


def answer(db: Session, work: SiteWork, reply: ReplyIn, tensors: Blob | None = None) -> None:
    """Only the first answer counts."""
    if not work.answered:
        work.tensors = keep(db, tensors) if tensors else None
        work.answered, work.reply = True, reply.model_dump(mode="json")
        announce(db, work.job_id or work.id)


def remove(db: Session, which: ColumnElement[bool]) -> None:
    for work in db.scalars(select(SiteWork).where(which)).all():
        discard(work.tensors)
        db.delete(work)


def withdraw_work(db: Session, job_id: str) -> None:
    remove(db, SiteWork.job_id == job_id)
    for helper in db.scalars(select(JobHelper).filter_by(job_id=job_id)).all():
        announce(db, helper.id)
        db.delete(helper)


def as_of_now(db: Session, work: SiteWork) -> Order:
    """An order that waited for its agent also leaves out what was excluded meanwhile."""
    order = ORDER.validate_python(work.order)
    if not isinstance(order, TrainingOrder):
        return order
    since = {"model_name": work.model_name, "since": work.created_at}
    newer = exclusions.combined(db.scalars(_EXCLUDED_SINCE, since))
    return replace(order, exclude=order.exclude | newer.at(work.client))
