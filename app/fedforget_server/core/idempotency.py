"""`Idempotency-Key`: a POST that is sent again finds what the first one made."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Header
from sqlalchemy import delete
from sqlalchemy.orm import Mapped, Session, mapped_column

from fedforget.evidence.digests import json_sha256
from fedforget_server.core.database import Table, now
from fedforget_server.core.problems import InvalidError

KEPT_FOR = timedelta(days=1)

IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=255)]


class UsedKey(Table):
    __tablename__ = "idempotency_keys"

    digest: Mapped[str] = mapped_column(primary_key=True)
    content: Mapped[str]
    made: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now, index=True)


@dataclass(frozen=True)
class IdempotentCall:
    """One POST. The key itself is never stored, so it salts the hash of the content."""

    actor: str
    key: str | None
    content: str

    def made_before(self, db: Session) -> str | None:
        used = db.get(UsedKey, json_sha256([self.actor, self.key])) if self.key else None
        if used and used.content != json_sha256([self.key, self.content]):
            raise InvalidError(
                "idempotency-key-reused",
                "This Idempotency-Key was already used for a different request. Use a new one.",
            )
        return used.made if used else None

    def remember(self, db: Session, made: str) -> None:
        if self.key:
            db.execute(delete(UsedKey).where(UsedKey.created_at < now() - KEPT_FOR))
            digest = json_sha256([self.actor, self.key])
            db.add(UsedKey(digest=digest, content=json_sha256([self.key, self.content]), made=made))
