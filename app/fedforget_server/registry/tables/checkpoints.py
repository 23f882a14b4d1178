from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget.protocol.api.models import CheckpointKind, Logits
from fedforget_server.core.database import Table, new_id, now
from fedforget_server.core.storage.blobs import Blob


class Checkpoint(Table):
    """Never changes, except that a purge takes its file away."""

    __tablename__ = "checkpoints"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True, default=lambda: new_id("ckpt"))
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    kind: Mapped[CheckpointKind] = mapped_column(String)
    parent_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"))
    blob_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    sha256: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    step: Mapped[dict[str, Any]] = mapped_column(deferred=True)  # a `provenance.Step`
    forgets: Mapped[list[str]] = mapped_column(default=list)  # to show; no rule rests on it
    last_round: Mapped[int] = mapped_column(default=0)
    stretch_id: Mapped[int | None] = mapped_column(ForeignKey("stretches.id"))
    # Its logits on a fixed input, from code known to be right. Workers check theirs against it.
    fingerprint: Mapped[Logits | None] = mapped_column(deferred=True)
    created_at: Mapped[datetime] = mapped_column(default=now)

    blob: Mapped[Blob | None] = relationship(lazy="joined")

    @property
    def purged(self) -> bool:
        return self.blob is None
