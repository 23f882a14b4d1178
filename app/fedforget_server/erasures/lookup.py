"""Finding a request, showing it, and logging what happens to it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import Select, bindparam, select
from sqlalchemy.orm import Session, selectinload
from sqlalchemy.sql.base import ExecutableOption

from fedforget.protocol.api.requests import Match, Progress, UnlearnRequestOut
from fedforget.protocol.marks import subject_mark
from fedforget.protocol.scope import hash_record_id
from fedforget.protocol.spec import listed
from fedforget_server import log
from fedforget_server.access.callers import OPERATORS, Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError, NotFoundError
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.log.tables import Event
from fedforget_server.registry import clients
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.models import Model

# Built once, since every poll runs it.
_BY_ID = select(UnlearnRequest).where(UnlearnRequest.id == bindparam("id"))
WITH_EXCLUSIONS = selectinload(UnlearnRequest.exclusions)
WITH_REASONS = (
    selectinload(UnlearnRequest.reason_note),
    selectinload(UnlearnRequest.extension_note),
)


def get_request(db: Session, request_id: str, caller: Caller | None = None) -> UnlearnRequest:
    request = db.scalar(_BY_ID, {"id": request_id})
    if request is None:
        raise NotFoundError("unknown-request", f'There is no unlearn request "{request_id}".')
    if caller:
        caller.check_model(request.model_name)
    return request


@contextlib.contextmanager
def writing(
    backend: Backend, request_id: str, caller: Caller | None = None
) -> Iterator[tuple[Session, UnlearnRequest]]:
    """A write transaction that holds up only the request's own model."""
    with backend.read() as db:
        model_name = get_request(db, request_id, caller).model_name
    with backend.write(model_name) as db:
        yield db, get_request(db, request_id)


def visible_to(caller: Caller) -> Select[UnlearnRequest]:
    query = select(UnlearnRequest)
    if caller.models is None:
        return query
    return query.where(UnlearnRequest.model_name.in_(caller.models))


def batch_of(db: Session, job: Job, *options: ExecutableOption) -> list[UnlearnRequest]:
    """Oldest first."""
    query = select(UnlearnRequest).filter_by(job_id=job.id).options(*options)
    return list(db.scalars(query.order_by(UnlearnRequest.position)))


def unpromoted(db: Session, model_name: str, *options: ExecutableOption) -> list[UnlearnRequest]:
    """Oldest first. A request whose job failed still stands, until it is cancelled."""
    query = select(UnlearnRequest).filter_by(
        model_name=model_name, cancelled=False, promoted_at=None
    )
    return list(db.scalars(query.options(*options).order_by(UnlearnRequest.position)))


def result_id(request: UnlearnRequest) -> str:
    if request.job.checkpoint_id is None:
        raise ConflictError(
            "no-result", f"Request {request.id} has no result: its job is {request.job.state}."
        )
    return request.job.checkpoint_id


def record_event(
    db: Session, actor: str, action: str, request: UnlearnRequest, **details: Any
) -> None:
    pseudonyms = clients.pseudonyms(db, request.model_name, request.clients)
    log.record(
        db,
        actor,
        action,
        model=request.model_name,
        request=request.id,
        clients=pseudonyms,
        **details,
    )


def record_events(
    db: Session,
    actor: str,
    action: str,
    requests: Sequence[UnlearnRequest],
    details_of: Callable[[UnlearnRequest], dict[str, Any]] = lambda _: {},
    note: notes.Note | None = None,
) -> None:
    """One for each of a model's requests, since a request's evidence holds only its own events."""
    if not requests:
        return
    model, known = requests[0].model_name, clients.of_model(db, requests[0].model_name)
    entries = [
        log.Entry(each.id, [known[name].pseudonym for name in each.clients], details_of(each))
        for each in requests
    ]
    log.record_all(db, actor, action, entries, model=model, note=note)


def present(
    backend: Backend, db: Session, caller: Caller, request: UnlearnRequest
) -> UnlearnRequestOut:
    return present_all(backend, db, caller, [request])[0]


def present_all(
    backend: Backend, db: Session, caller: Caller, requests: Sequence[UnlearnRequest]
) -> list[UnlearnRequestOut]:
    reasons = notes.read_all(
        backend, (note for each in requests for note in (each.reason_note, each.extension_note))
    )
    return [_present(backend, db, caller, request, reasons) for request in requests]


def _may_see_ids(db: Session, caller: Caller, request: UnlearnRequest) -> bool:
    """An officer sees only those that the same token typed."""
    filer = select(Event.actor).filter_by(request=request.id, action="request.accepted")
    return caller.role in OPERATORS.roles or db.scalar(filer) == caller.id


def _client_of(request: UnlearnRequest) -> str | None:
    if request.granularity != "instance" or request.is_for_every_site:
        return None
    return request.exclusions[0].client if request.subject_count else request.clients[0]


def _matches(request: UnlearnRequest) -> list[Match]:
    found = (Match(client=row.client or "", records=row.matched) for row in request.exclusions)
    return [match for match in found if match.client in request.clients]


def _present(
    backend: Backend,
    db: Session,
    caller: Caller,
    request: UnlearnRequest,
    reasons: dict[str | None, str],
) -> UnlearnRequestOut:
    names = select(Model.classes).filter_by(name=request.model_name)
    class_names = db.scalars(names).one() if request.classes else []
    shown = {
        **vars(request),
        **Progress.model_validate(request.job).model_dump(),
        "verdict": request.verdict,
        "summary": request.report and request.report.summary,
        "model": request.model_name,
        "clients": request.clients if request.granularity == "client" else None,
        "client": _client_of(request),
        "id_count": None if request.subject_count else request.record_count or None,
        "subject_count": request.subject_count or None,
        "matches": _matches(request) if request.subject_count else None,
        "classes": [class_names[index] for index in request.classes] or None,
        "reason": reasons.get(request.reason_key),
        "extension_reason": reasons.get(request.extension_key),
    }
    if request.job.unmatched and request.scope_note and _may_see_ids(db, caller, request):
        key, unmatched = get_model(db, request.model_name).id_key, set(request.job.unmatched)
        words = notes.read(backend, request.scope_note)
        name_of = subject_mark if request.subject_count else hash_record_id
        ids = [
            each
            for each in words.get("ids") or words["subjects"]
            if name_of(key, each) in unmatched
        ]
        shown["error"] = f"{request.job.error} They are {listed(ids, 100)}."
    if request.cancelled:
        shown["state"] = "cancelled"
    return UnlearnRequestOut.model_validate(shown)
