"""Filing many requests in one call, so that one job carries them."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.common import Problem
from fedforget.protocol.api.requests import FilingOut, UnlearnRequestIn
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import InvalidError, RefusalError
from fedforget_server.erasures import lifecycle, lookup, requests
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.datasets import Indexes


def accept_all(
    backend: Backend, bodies: Sequence[UnlearnRequestIn], caller: Caller, key: str | None
) -> list[FilingOut]:
    """One that is refused does not stop the rest."""
    if any(body.dry_run for body in bodies):
        raise InvalidError("invalid-input", "A dry run takes one request. Nothing was accepted.")
    began, filed, refused = now(), dict[int, str](), dict[int, Problem]()
    with Indexes(backend) as indexes:
        for n, body in enumerate(bodies):
            try:
                own_key = key and f"{key}/{n}"
                filed[n] = requests.file(
                    backend, indexes, body, caller, own_key, is_one_of_many=True
                )
            except RefusalError as refusal:
                refused[n] = _problem(refusal)
    for model_name in {bodies[n].model for n in filed}:
        with backend.write(model_name) as db:
            _stop_waiting(db, model_name)
        lifecycle.wake(backend, model_name)
    with backend.read() as db:
        query = select(UnlearnRequest).where(UnlearnRequest.id.in_(filed.values()))
        rows = db.scalars(query.options(*lookup.WITH_REASONS, lookup.WITH_EXCLUSIONS)).all()
        shown = {each.id: each for each in lookup.present_all(backend, db, caller, rows)}
    return [
        FilingOut(request=None, is_new=False, refusal=refused[n])
        if n in refused
        else FilingOut(
            request=shown[filed[n]], is_new=shown[filed[n]].created_at >= began, refusal=None
        )
        for n in range(len(bodies))
    ]


def _stop_waiting(db: Session, model_name: str) -> None:
    for job in db.scalars(
        select(Job).filter_by(model_name=model_name, state="queued", started_at=None)
    ):
        job.deadline = now()


def _problem(refusal: RefusalError) -> Problem:
    kind, status = f"urn:fedforget:problem:{refusal.code}", refusal.status
    detail = str(refusal).replace(" Nothing was accepted.", "")  # the others may have been
    return Problem(type=kind, title=status.phrase, status=status, detail=detail)
