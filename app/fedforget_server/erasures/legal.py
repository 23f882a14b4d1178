"""Deadlines under GDPR Art. 12(3), and legal holds."""

from datetime import date

from dateutil.relativedelta import relativedelta
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import ExtensionIn, LegalHoldIn
from fedforget_server.core.problems import ConflictError
from fedforget_server.erasures.lookup import record_event
from fedforget_server.erasures.tables.requests import UnlearnRequest


def due_date(received_on: date, extension_months: int = 0) -> date:
    """The same day of a later month, or that month's last day. Never moved past a holiday."""
    return received_on + relativedelta(months=1 + extension_months)


def _purged(request: UnlearnRequest) -> ConflictError:
    return ConflictError("already-purged", f"The data of request {request.id} has been purged.")


def extend(db: Session, request: UnlearnRequest, body: ExtensionIn, actor: str) -> None:
    if request.secrets is None:
        raise _purged(request)
    request.secrets.extension_reason = body.reason
    request.due_on = due_date(request.received_on, body.months)
    due_on = request.due_on.isoformat()
    record_event(db, actor, "request.extended", request, due_on=due_on, note=body.reason)


def set_hold(db: Session, request: UnlearnRequest, body: LegalHoldIn, actor: str) -> None:
    if request.purge_record:
        raise _purged(request)
    request.legal_hold = body.held
    record_event(db, actor, "request.legal-hold-set", request, held=body.held, note=body.reason)
