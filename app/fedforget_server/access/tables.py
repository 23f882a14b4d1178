from datetime import datetime

from sqlalchemy import String
from sqlalchemy.orm import Mapped, mapped_column

from fedforget.protocol.api.access import Role
from fedforget_server.core.database import Table


class Token(Table):
    __tablename__ = "tokens"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    secret_sha256: Mapped[str] = mapped_column(unique=True)
    role: Mapped[Role] = mapped_column(String)
    label: Mapped[str | None]
    models: Mapped[list[str] | None]
    client: Mapped[str | None]
    expires_at: Mapped[datetime]
    revoked: Mapped[bool] = mapped_column(default=False)


class ConsoleSession(Table):
    __tablename__ = "console_sessions"

    secret_sha256: Mapped[str] = mapped_column(primary_key=True)
    caller_id: Mapped[str]
    token_proof: Mapped[str]  # shows when FEDFORGET_ADMIN_TOKEN, which has no row, has changed
    expires_at: Mapped[datetime] = mapped_column(index=True)
