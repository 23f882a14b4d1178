"""The audit log."""

from typing import Any

from pydantic import Field

from fedforget.protocol.api.common import Out


class Event(Out):
    seq: int
    time: str = Field(description="UTC, in RFC 3339.")
    actor: str
    action: str
    model: str | None
    request: str | None
    clients: list[str] = Field(description="Pseudonyms.")
    details: dict[str, Any]
    previous: str
    hash: str


class EventWithNote(Event):
    note: str | None = Field(
        description="A reason that was given. The chain holds only its salted hash, "
        "and a purge erases the words."
    )
