from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget.protocol.api.requests import Granularity, Ground
from fedforget.protocol.parameters import Method
from fedforget.protocol.scope import Scope
from fedforget_server.core.database import Table, now
from fedforget_server.erasures.tables.jobs import Job


class RequestSecrets(Table):
    """What a purge erases of a request: its record ids, its free text, and the salt."""

    __tablename__ = "request_secrets"

    request_id: Mapped[str] = mapped_column(ForeignKey("unlearn_requests.id"), primary_key=True)
    salt: Mapped[str]
    scope: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    reason: Mapped[str | None]
    extension_reason: Mapped[str | None]
    unmatched_ids: Mapped[list[str] | None]  # as a remote site reported them


class UnlearnRequest(Table):
    __tablename__ = "unlearn_requests"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    job_id: Mapped[str]  # the latest attempt
    created_at: Mapped[datetime] = mapped_column(default=now)

    granularity: Mapped[Granularity] = mapped_column(String)
    clients: Mapped[list[str]]
    record_hashes: Mapped[list[str]] = mapped_column(deferred=True)
    record_count: Mapped[int]
    classes: Mapped[list[int]]
    scope_digest: Mapped[str]  # the same for the same data, and never shown
    scope_commitment: Mapped[str]
    readmitted: Mapped[list[str]] = mapped_column(default=list)

    method: Mapped[Method] = mapped_column(String)
    parameters: Mapped[dict[str, Any]]
    hold_training: Mapped[bool]
    promote_on_pass: Mapped[bool]
    set_aside_rounds: Mapped[bool]

    reference: Mapped[str | None]
    ground: Mapped[Ground | None] = mapped_column(String)
    received_on: Mapped[date]
    due_on: Mapped[date]
    legal_hold: Mapped[bool] = mapped_column(default=False)

    cancelled: Mapped[bool] = mapped_column(default=False)
    promoted_at: Mapped[datetime | None]
    promoted_checkpoint_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"))
    purge_record: Mapped[dict[str, Any] | None]  # set when the purge begins
    purged_at: Mapped[datetime | None]
    receipt: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    job: Mapped[Job] = relationship(
        primaryjoin="foreign(UnlearnRequest.job_id) == Job.id", lazy="joined", viewonly=True
    )
    secrets: Mapped[RequestSecrets | None] = relationship(
        lazy="joined", cascade="all, delete-orphan"
    )

    @property
    def holds_training(self) -> bool:
        return self.hold_training and self.promoted_at is None

    @property
    def scope(self) -> Scope:
        """What has to stay out of the model."""
        if self.granularity == "client":
            return Scope(clients=frozenset(self.clients) - frozenset(self.readmitted))
        if self.granularity == "instance":
            return Scope(records={self.clients[0]: frozenset(self.record_hashes)})
        return Scope(classes=frozenset(self.classes))
