from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget_server.core.database import Table, now
from fedforget_server.core.storage.blobs import Blob

RESULT = ""  # in place of a client's name, on the round's aggregated weights


class Round(Table):
    __tablename__ = "rounds"
    __table_args__ = (UniqueConstraint("model_name", "run", "number"),)

    position: Mapped[int] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"))
    run: Mapped[str]
    number: Mapped[int]
    base_id: Mapped[str] = mapped_column(ForeignKey("checkpoints.id"))
    result_id: Mapped[str] = mapped_column(ForeignKey("checkpoints.id"))
    clients: Mapped[list[str]]
    lr: Mapped[float | None]
    set_aside: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime] = mapped_column(default=now)


class Update(Table):
    """A client's float32 delta. Weights are never kept: they would hold the base's knowledge."""

    __tablename__ = "updates"
    __table_args__ = (Index(None, "model_name", "client"),)

    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), primary_key=True)
    run: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    client: Mapped[str] = mapped_column(primary_key=True)
    base_id: Mapped[str] = mapped_column(ForeignKey("checkpoints.id"))
    examples: Mapped[float]
    sha256: Mapped[str | None]  # of the upload, to know it if it comes again
    blob_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    committed: Mapped[bool] = mapped_column(default=False, index=True)

    blob: Mapped[Blob | None] = relationship(lazy="joined")


class SumsSegment(Table):
    """The running sums along a stretch of the lineage.

    Rounds fold into it in place until a job reads it and seals it. The next round then carries on
    in a copy, which shares the files of every client that has not trained since.
    """

    __tablename__ = "stretches"

    id: Mapped[int] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    sealed: Mapped[bool] = mapped_column(default=False)
    totals_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    updates: Mapped[int] = mapped_column(default=0)

    totals: Mapped[Blob | None] = relationship(lazy="joined")


class ClientSums(Table):
    __tablename__ = "client_sums"

    stretch_id: Mapped[int] = mapped_column(ForeignKey("stretches.id"), primary_key=True)
    client: Mapped[str] = mapped_column(primary_key=True)
    blob_key: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    rounds: Mapped[int]

    blob: Mapped[Blob] = relationship(lazy="joined")
