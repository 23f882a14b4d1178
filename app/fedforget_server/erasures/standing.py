"""What accepted requests demand of training, from the moment they are accepted."""

from collections.abc import Collection, Iterable
from functools import reduce
from operator import or_

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import listed
from fedforget_server.core.problems import ConflictError
from fedforget_server.erasures.tables.jobs import OPEN, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Model


def requests_in_force(db: Session, model_name: str) -> list[UnlearnRequest]:
    """Oldest first. A request whose job failed still stands, until it is cancelled."""
    query = select(UnlearnRequest).filter_by(model_name=model_name, cancelled=False)
    return list(db.scalars(query.order_by(UnlearnRequest.position)))


def combined_scope(requests: Iterable[UnlearnRequest]) -> Scope:
    return reduce(or_, (request.scope for request in requests), Scope())


def excluded_clients(requests: Iterable[UnlearnRequest]) -> frozenset[str]:
    """Without loading anyone's record hashes."""
    return combined_scope(r for r in requests if r.granularity == "client").clients


def has_open_job(db: Session, model_name: str) -> bool:
    jobs = select(Job.id).filter_by(model_name=model_name).where(Job.state.in_(OPEN))
    return db.scalar(jobs.limit(1)) is not None


def check_training_allowed(db: Session, model: Model, clients: Collection[str]) -> None:
    requests = requests_in_force(db, model.name)
    for request in requests:
        if gone := excluded_clients([request]) & set(clients):
            raise ConflictError(
                "forgotten-client",
                f"Client {listed(sorted(gone))} is excluded by request {request.id}, so a model "
                "trained with it cannot be recorded. Train without it, or readmit it.",
            )
    for request in requests:
        if request.holds_training:
            raise ConflictError(
                "training-held",
                f'Training of "{model.name}" is held until request {request.id} '
                "is promoted or cancelled.",
            )
