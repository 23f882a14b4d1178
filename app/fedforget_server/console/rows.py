"""A request as one line of a list. Making one reads nothing from the object store."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget_server.console import statuses
from fedforget_server.core.database import now
from fedforget_server.erasures.reports.words import count_of
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Model

NAMES_SHOWN = 3


@dataclass(frozen=True)
class Row:
    id: str
    reference: str | None
    model: str
    scope: str
    stage: str  # a key of `STATUSES`
    due_on: date
    days_left: int | None
    legal_hold: bool

    @property
    def status(self) -> statuses.Status:
        return statuses.STATUSES[self.stage]

    @property
    def is_due_soon(self) -> bool:
        return self.days_left is not None and self.days_left <= statuses.DUE_SOON.days


def rows_of(db: Session, requests: Sequence[UnlearnRequest]) -> list[Row]:
    with_classes = {request.model_name for request in requests if request.classes}
    names = select(Model.name, Model.classes).where(Model.name.in_(with_classes))
    classes, today = {model.name: model.classes for model in db.execute(names)}, now().date()
    return [
        Row(
            id=request.id,
            reference=request.reference,
            model=request.model_name,
            scope=_scope(request, classes.get(request.model_name, [])),
            stage=statuses.status_of(request),
            due_on=request.due_on,
            days_left=statuses.days_left(request, today),
            legal_hold=request.legal_hold,
        )
        for request in requests
    ]


def _scope(request: UnlearnRequest, class_names: list[str]) -> str:
    if request.subject_count:
        # Its `clients` are only the sites that have the records, which changes as they answer.
        where = "any site" if request.is_for_every_site else _only_site(request)
        return f"{count_of(request.subject_count, 'person')}, at {where}"
    if request.granularity == "instance":
        return f"{count_of(request.record_count, 'record')} of {_some(request.clients)}"
    if request.granularity == "client":
        return f"Client{'s' * (len(request.clients) > 1)} {_some(request.clients)}"
    names = [class_names[index] for index in request.classes]
    return f"Class{'es' * (len(names) > 1)} {_some(names)}"


def _only_site(request: UnlearnRequest) -> str:
    return f"{request.clients[0] if request.clients else request.exclusions[0].client} only"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
