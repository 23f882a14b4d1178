"""The hash-chained log. This module appends to it."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from fedforget.evidence import chain
from fedforget_server.core.database import lock_the_log, now
from fedforget_server.core.storage.blobs import keep
from fedforget_server.log.notes import Note
from fedforget_server.log.tables import Event, EventClient, EventNote

SERVICE = "service"  # the actor, when no caller is
_LAST = select(Event.seq, Event.hash, Event.time).order_by(Event.seq.desc()).limit(1)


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
    lock_the_log(db)
    last_seq, last_hash, last_time = db.execute(_LAST).first() or (0, chain.GENESIS, "")
    seq = last_seq + 1
    if note is not None:
        details["note_commitment"] = note.commitment
    pseudonyms = sorted(set(clients))
    event = {
        "seq": seq,
        "time": max(timestamp(now()), last_time),  # in order, though replicas' clocks differ
        "actor": actor,
        "action": action,
        "model": model,
        "request": request,
        "clients": pseudonyms,
        "details": details,
        "previous": last_hash,
    }
    db.execute(insert(Event), {**event, "hash": chain.event_hash(event)})
    if pseudonyms:
        db.execute(insert(EventClient), [{"pseudonym": name, "seq": seq} for name in pseudonyms])
    if note is not None:
        db.add(EventNote(seq=seq, blob=keep(db, note.blob)))
