from datetime import UTC, datetime

from sqlalchemy.orm import Mapped, mapped_column

from fedforget_server.core.database import Table, new_id, now

NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class Webhook(Table):
    """A destination, and how far along the audit log it has been told."""

    __tablename__ = "webhooks"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True, default=lambda: new_id("hook"))
    url: Mapped[str]
    secret: Mapped[str]
    told_up_to: Mapped[int]
    failures: Mapped[int] = mapped_column(default=0)
    not_before: Mapped[datetime] = mapped_column(default=now)

    @property
    def disabled(self) -> bool:
        return self.not_before == NEVER
