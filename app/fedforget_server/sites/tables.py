from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget_server.core.database import Table, new_id, now
from fedforget_server.core.storage.blobs import Blob


class SiteWork(Table):
    """An order for a remote site. It is offered until it is answered, so agents can restart."""

    __tablename__ = "site_work"
    __table_args__ = (Index(None, "model_name", "client"),)

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True, default=lambda: new_id("work"))
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), index=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"))
    client: Mapped[str]
    # For a hosted site: the worker that is to carry it out. `client` is then its data set's key.
    helper_id: Mapped[str | None]
    order: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    inputs: Mapped[dict[str, Any]]  # the key of each blob, by name
    created_at: Mapped[datetime] = mapped_column(default=now)
    answered: Mapped[bool] = mapped_column(default=False)
    reply: Mapped[dict[str, Any] | None]
    tensors_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)

    tensors: Mapped[Blob | None] = relationship(lazy="joined")


class Absence(Table):
    """The longest deadline that a site has missed. It counts until its agent is heard from."""

    __tablename__ = "site_absences"

    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), primary_key=True)
    client: Mapped[str] = mapped_column(primary_key=True)
    deadline: Mapped[float]
    noted_at: Mapped[datetime]


class JobHelper(Table):
    """A worker that serves some of the hosted sites of another worker's job."""

    __tablename__ = "job_helpers"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    is_ready: Mapped[bool] = mapped_column(default=False)  # it has loaded the data
