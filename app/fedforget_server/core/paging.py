"""Cursor paging, on a column that only grows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Query
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

from fedforget.protocol.api.common import Page


@dataclass(frozen=True)
class Paging:
    limit: Annotated[int, Query(ge=1, le=1000)] = 100
    cursor: Annotated[str | None, Query(pattern="^[0-9]{1,9}$")] = None

    def page[Item](
        self,
        db: Session,
        query: Select[Any],
        position: InstrumentedAttribute[int],
        present: Callable[[Any], Item],
    ) -> Page[Item]:
        """Oldest first."""
        rest = query.add_columns(position).where(position > int(self.cursor or 0))
        rows = db.execute(rest.order_by(position).limit(self.limit + 1)).all()
        shown = rows[: self.limit]
        return Page(
            items=[present(row[0]) for row in shown],
            next_cursor=str(shown[-1][-1]) if len(rows) > self.limit else None,
        )


PagingDep = Annotated[Paging, Depends()]
