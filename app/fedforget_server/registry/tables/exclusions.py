from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column

from fedforget.protocol.scope import Scope
from fedforget_server.core.database import Table, now


class Exclusion(Table):
    """Data that has to stay out of training: a client, some of a client's records, or classes.

    Erasures write these rows, and the registry reads them. Provenance names them by id, so a row
    that no longer counts is lifted, and never deleted.
    """

    __tablename__ = "exclusions"

    id: Mapped[int] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    request_id: Mapped[str] = mapped_column(index=True)
    since: Mapped[datetime] = mapped_column(default=now)

    client: Mapped[str | None]
    # Each record's marks, by its name. They are None until the record's site has found it.
    records: Mapped[dict[str, list[str] | None] | None]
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
        marks = (mark for name, bound in self.records.items() for mark in bound or [name])
        return Scope(records={self.client: frozenset(marks)})

    @property
    def unbound(self) -> list[str]:
        return [name for name, marks in (self.records or {}).items() if marks is None]
