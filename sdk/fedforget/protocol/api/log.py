"""The audit log."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fedforget.protocol.api.common import In, ModelName, Name, Out, Reference


def _with_a_zone(moment: datetime) -> datetime:
    """A time without one is UTC."""
    if not 1 < moment.year < 9999:  # where shifting the zone would overflow
        raise ValueError("the year is out of range")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Moment = Annotated[datetime, AfterValidator(_with_a_zone)]
Action = Annotated[str, Field(pattern=r"^[a-z._-]{1,64}$")]


class LogFilters(In):
    model: ModelName | None = None
    request: Reference | None = None
    client: Name | None = None
    actor: Name | None = None
    action: Action | None = None
    since: Moment | None = None
    until: Moment | None = None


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
