from datetime import datetime
from itertools import chain
from typing import Literal

from sqlalchemy import ForeignKey, Index, String, text
from sqlalchemy.orm import Mapped, mapped_column

from fedforget.protocol.marks import SUBJECT
from fedforget.protocol.scope import Scope
from fedforget_server.core.database import Table, now

_IS_WHOLE = text("records IS NULL")


class Exclusion(Table):
    """Data that has to stay out of training: a client, some of a client's records, or classes.

    Erasures write these rows, and the registry reads them. Provenance names them by id, so a row
    that no longer counts is lifted, and never deleted.
    """

    __tablename__ = "exclusions"
    # Clients and classes, which are few, can be found without reading every request for records.
    __table_args__ = (
        Index(
            "ix_exclusions_whole", "model_name", postgresql_where=_IS_WHOLE, sqlite_where=_IS_WHOLE
        ),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    request_id: Mapped[str] = mapped_column(index=True)
    since: Mapped[datetime] = mapped_column(default=now)

    client: Mapped[str | None]
    # Each record's or person's marks, by its name. They are None until the site has found it, and
    # empty for a person of whom the site has no record.
    records: Mapped[dict[str, list[str] | None] | None]
    matched: Mapped[int | None]  # for people: how many records the site has, once it has said
    classes: Mapped[list[int]] = mapped_column(default=list)

    holds_training: Mapped[bool] = mapped_column(default=False)
    lifted: Mapped[Literal["cancelled", "readmitted"] | None] = mapped_column(String)
    promoted_checkpoint_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"))
    purge: Mapped[Literal["begun", "done"] | None] = mapped_column(String)

    @property
    def scope(self) -> Scope:
        if self.client is None:
            return Scope(classes=frozenset(self.classes))
        if self.records is None:
            return Scope(clients=frozenset([self.client]))
        named = ([name] if bound is None else bound for name, bound in self.records.items())
        marks = frozenset(chain.from_iterable(named))
        return Scope(records={self.client: marks} if marks else {})

    @property
    def names_people(self) -> bool:
        return next(iter(self.records or ()), "").startswith(SUBJECT)

    @property
    def unbound(self) -> list[str]:
        return [name for name, marks in (self.records or {}).items() if marks is None]


class NamedPerson(Table):
    """An index of the people in `Exclusion.records`, by their keyed hashes."""

    __tablename__ = "named_people"

    name: Mapped[str] = mapped_column(primary_key=True)
    request_id: Mapped[str] = mapped_column(primary_key=True)
