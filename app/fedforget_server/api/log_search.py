"""Filtering the log, so that a page costs the same however long the log is."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, false, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from fedforget.protocol.api.log import EventWithNote, LogFilters
from fedforget_server import log
from fedforget_server.access.callers import Caller
from fedforget_server.access.tables import Token
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.log.tables import Event, EventClient, EventNote
from fedforget_server.registry.tables.models import Client

# A release was once logged as a setting with `held` false, and such events cannot be changed.
HOLD_SET, HOLD_RELEASED = "request.legal-hold-set", "request.legal-hold-released"


def matching(
    db: Session, filters: LogFilters, caller: Caller
) -> tuple[Select[Any], InstrumentedAttribute[int]]:
    """The query, and the column to page it by."""
    query, seq = select(Event), Event.seq
    if caller.models is not None:
        query = query.where(Event.model.in_(caller.models))
    if filters.model:
        query = query.where(Event.model == filters.model)
    if filters.request:
        named = db.scalars(select(UnlearnRequest.id).filter_by(reference=filters.request)).all()
        query = query.where(Event.request.in_([filters.request, *named]))
    if filters.actor:
        labelled = db.scalars(select(Token.id).filter_by(label=filters.actor)).all()
        query = query.where(Event.actor.in_([filters.actor, *labelled]))
    if filters.action:
        query = query.where(_has_action(filters.action))
    if filters.client:
        query, seq = query.join(EventClient), EventClient.seq
        query = query.where(
            EventClient.pseudonym.in_(_pseudonyms(db, filters.client, filters.model))
        )
    # Times never go back, so a span of time is a span of positions.
    if filters.since:
        later = select(Event.seq).where(Event.time >= log.timestamp(filters.since))
        first = db.scalar(later.order_by(Event.time, Event.seq).limit(1))
        query = query.where(seq >= first if first else false())
    if filters.until:
        earlier = select(Event.seq).where(Event.time <= log.timestamp(filters.until))
        last = db.scalar(earlier.order_by(Event.time.desc(), Event.seq.desc()).limit(1))
        query = query.where(seq <= last if last else false())
    return query, seq


def _has_action(action: str) -> ColumnElement[bool]:
    if action not in {HOLD_SET, HOLD_RELEASED}:
        return Event.action == action
    is_held: ColumnElement[bool] = Event.details["held"].as_boolean()
    return Event.action.in_((HOLD_SET, HOLD_RELEASED)) & (is_held == (action == HOLD_SET))


def action_of(event: EventWithNote) -> str:
    is_release = event.action == HOLD_SET and not event.details["held"]
    return HOLD_RELEASED if is_release else event.action


def with_notes(backend: Backend, db: Session, events: Sequence[Event]) -> list[EventWithNote]:
    noted = [event.seq for event in events if "note_commitment" in event.details]
    rows = db.scalars(select(EventNote).where(EventNote.seq.in_(noted))).all() if noted else []
    texts = notes.read_all(backend, (row.blob for row in rows))
    by_seq = {row.seq: texts[row.blob_key] for row in rows}
    return [EventWithNote.model_validate({**vars(e), "note": by_seq.get(e.seq)}) for e in events]


def _pseudonyms(db: Session, client: str, model: str | None) -> list[str]:
    """As few as can be: only for one does the index give the events in order."""
    named = select(Client.pseudonym).filter_by(name=client)
    itself = select(EventClient.pseudonym).filter_by(pseudonym=client).limit(1)
    return [*db.scalars(named.filter_by(model_name=model) if model else named), *db.scalars(itself)]
