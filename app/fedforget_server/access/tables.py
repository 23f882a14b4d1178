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
