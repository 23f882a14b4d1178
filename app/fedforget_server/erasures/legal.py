"""Deadlines under GDPR Art. 12(3), and legal holds."""

from datetime import date

from dateutil.relativedelta import relativedelta
from sqlalchemy.orm import Session

from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import keep
from fedforget_server.erasures.lookup import record_event
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.notes import Note


def due_date(received_on: date, extension_months: int = 0) -> date:
    """The same day of a later month, or that month's last day. Never moved past a holiday."""
    return received_on + relativedelta(months=1 + extension_months)


def _check_open(request: UnlearnRequest) -> None:
    if request.purge_record:
        raise ConflictError("already-purged", f"The data of request {request.id} has been purged.")


def extend(db: Session, request: UnlearnRequest, months: int, reason: Note, actor: str) -> None:
    _check_open(request)
    due_on = due_date(request.received_on, months)
    if due_on < request.due_on:
        raise ConflictError(
            "already-extended",
            f"Request {request.id} is already extended to {request.due_on}, which is later than "
            f"{due_on}. An extension cannot be taken back.",
        )
    if due_on > request.due_on and request.due_on < now().date():
        raise ConflictError(
            "deadline-passed",
            f"Request {request.id} was due on {request.due_on}. A deadline can be extended only "
            "before it has passed.",
        )
    request.due_on, request.extension_note = due_on, keep(db, reason.blob)
    record_event(db, actor, "request.extended", request, due_on=due_on.isoformat(), note=reason)


def set_hold(db: Session, request: UnlearnRequest, held: bool, reason: Note, actor: str) -> None:
    _check_open(request)
    request.legal_hold = held
    action = "request.legal-hold-set" if held else "request.legal-hold-released"
    record_event(db, actor, action, request, held=held, note=reason)
