from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget_server.core.database import Table, now
from fedforget_server.core.storage.blobs import Blob

FILTERS = ("model", "request", "actor", "action", "time", "model action", "actor action")


class Event(Table):
    """Append-only: the database refuses to update or delete these rows."""

    __tablename__ = "events"
    __table_args__ = tuple(Index(None, *columns.split(), "seq") for columns in FILTERS)

    seq: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    time: Mapped[str]
    actor: Mapped[str]
    action: Mapped[str]
    model: Mapped[str | None]
    request: Mapped[str | None]
    clients: Mapped[list[str]]
    details: Mapped[dict[str, Any]]
    previous: Mapped[str]
    hash: Mapped[str]


class EventClient(Table):
    """An index of `Event.clients`."""

    __tablename__ = "event_clients"

    pseudonym: Mapped[str] = mapped_column(primary_key=True)
    seq: Mapped[int] = mapped_column(ForeignKey("events.seq"), primary_key=True)


class EventNote(Table):
    """Free text that an event commits to, kept outside the chain so that it can be erased."""

    __tablename__ = "notes"

    seq: Mapped[int] = mapped_column(ForeignKey("events.seq"), primary_key=True)
    blob_key: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)

    blob: Mapped[Blob] = relationship(lazy="joined")


class SigningKey(Table):
    __tablename__ = "signing_keys"

    id: Mapped[int] = mapped_column(primary_key=True)
    public_pem: Mapped[str]
    private_pem: Mapped[str | None]  # gone once the key is retired
    created_at: Mapped[datetime] = mapped_column(default=now)
