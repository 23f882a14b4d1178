"""Filtering the log, so that a page costs the same however long the log is."""

from typing import Any

from sqlalchemy import Select, false, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from fedforget.protocol.api.log import LogFilters
from fedforget_server import log
from fedforget_server.log.tables import Event, EventClient
from fedforget_server.registry.tables.models import Client


def matching(db: Session, filters: LogFilters) -> tuple[Select[Any], InstrumentedAttribute[int]]:
    """The query, and the column to page it by."""
    exact = filters.model_dump(include={"model", "request", "actor", "action"}, exclude_none=True)
    query, seq = select(Event).filter_by(**exact), Event.seq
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


def _pseudonyms(db: Session, client: str, model: str | None) -> list[str]:
    """As few as can be: only for one does the index give the events in order."""
    named = select(Client.pseudonym).filter_by(name=client)
    itself = select(EventClient.pseudonym).filter_by(pseudonym=client).limit(1)
    return [*db.scalars(named.filter_by(model_name=model) if model else named), *db.scalars(itself)]
