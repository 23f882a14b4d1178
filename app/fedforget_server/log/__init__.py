"""The hash-chained log. This module appends to it."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from fedforget.evidence import chain
from fedforget_server.core.database import lock_the_log, now
from fedforget_server.core.storage.blobs import keep
from fedforget_server.log.notes import Note
from fedforget_server.log.tables import Event, EventClient, EventNote

SERVICE = "service"  # the actor, when no caller is
_LAST = select(Event.seq, Event.hash, Event.time).order_by(Event.seq.desc()).limit(1)


class Entry(NamedTuple):
    request: str | None
    clients: Iterable[str]
    details: dict[str, Any]


def timestamp(moment: datetime) -> str:
    """Of fixed width, so that text order is time order."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def head(db: Session) -> tuple[int, str]:
    last = db.execute(_LAST).first()
    return (last.seq, last.hash) if last else (0, chain.GENESIS)


def record(
    db: Session,
    actor: str,
    action: str,
    *,
    model: str | None = None,
    request: str | None = None,
    clients: Iterable[str] = (),
    note: Note | None = None,
    **details: Any,
) -> None:
    """Append an event, in the write transaction of the change that it records.

    The log outlives a purge. `clients` are pseudonyms, and `details` hold only ids, hashes and
    numbers. Anything that a user wrote goes in `note`.
    """
    record_all(db, actor, action, [Entry(request, clients, details)], model=model, note=note)


def record_all(
    db: Session,
    actor: str,
    action: str,
    entries: Iterable[Entry],
    *,
    model: str | None,
    note: Note | None = None,
) -> None:
    """As `record`, for each entry, in the few statements that one takes. There is at least one."""
    lock_the_log(db)
    seq, last_hash, last_time = db.execute(_LAST).first() or (0, chain.GENESIS, "")
    time = max(timestamp(now()), last_time)  # in order, though replicas' clocks differ
    commitment = {"note_commitment": note.commitment} if note else {}
    events: list[dict[str, Any]] = []
    for entry in entries:
        seq += 1
        event = {
            "seq": seq,
            "time": time,
            "actor": actor,
            "action": action,
            "model": model,
            "request": entry.request,
            "clients": sorted(set(entry.clients)),
            "details": entry.details | commitment,
            "previous": last_hash,
        }
        last_hash = chain.event_hash(event)
        events.append({**event, "hash": last_hash})
    db.execute(insert(Event), events)
    if named := [{"pseudonym": name, "seq": e["seq"]} for e in events for name in e["clients"]]:
        db.execute(insert(EventClient), named)
    if note is not None:
        blob = keep(db, note.blob)
        db.add_all(EventNote(seq=event["seq"], blob=blob) for event in events)
