from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget.protocol.api.requests import Granularity, Ground
from fedforget.protocol.findings import Verdict
from fedforget.protocol.parameters import Method
from fedforget.protocol.scope import Scope
from fedforget_server.core.database import Table, now
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.registry.tables.exclusions import Exclusion


class Report(Table):
    """What one job's result means for one request."""

    __tablename__ = "reports"

    request_id: Mapped[str] = mapped_column(ForeignKey("unlearn_requests.id"), primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    verdict: Mapped[Verdict] = mapped_column(String)
    summary: Mapped[str]
    envelope: Mapped[dict[str, Any]] = mapped_column(deferred=True)


class UnlearnRequest(Table):
    __tablename__ = "unlearn_requests"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    job_id: Mapped[str] = mapped_column(index=True)  # the latest attempt
    created_at: Mapped[datetime] = mapped_column(default=now)

    granularity: Mapped[Granularity] = mapped_column(String)
    clients: Mapped[list[str]]
    record_count: Mapped[int]
    subject_count: Mapped[int] = mapped_column(default=0)
    is_for_every_site: Mapped[bool] = mapped_column(default=False)  # people, and no `client`
    classes: Mapped[list[int]]
    scope_digest: Mapped[str] = mapped_column(index=True)  # equal for the same data; never shown
    scope_commitment: Mapped[str]

    # Notes, which a purge destroys: the scope in the user's words, and two reasons.
    scope_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    reason_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    extension_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)

    method: Mapped[Method] = mapped_column(String)
    parameters: Mapped[dict[str, Any]]
    hold_training: Mapped[bool]
    promote_on_pass: Mapped[bool]
    set_aside_rounds: Mapped[bool]

    reference: Mapped[str | None] = mapped_column(index=True)
    ground: Mapped[Ground | None] = mapped_column(String)
    received_on: Mapped[date]
    due_on: Mapped[date] = mapped_column(index=True)
    legal_hold: Mapped[bool] = mapped_column(default=False)

    cancelled: Mapped[bool] = mapped_column(default=False)
    promoted_at: Mapped[datetime | None]
    promoted_checkpoint_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"))
    # What later heads are searched for, since its promotion: see `relearning`.
    signs: Mapped[list[dict[str, Any]] | None] = mapped_column(deferred=True)
    relearned_at: Mapped[datetime | None]
    purge_record: Mapped[dict[str, Any] | None]  # set when the purge begins
    purged_at: Mapped[datetime | None]
    receipt: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    job: Mapped[Job] = relationship(
        primaryjoin="foreign(UnlearnRequest.job_id) == Job.id", lazy="joined", viewonly=True
    )
    report: Mapped[Report | None] = relationship(
        primaryjoin="(UnlearnRequest.id == foreign(Report.request_id))"
        " & (UnlearnRequest.job_id == foreign(Report.job_id))",
        lazy="joined",
        viewonly=True,
    )
    exclusions: Mapped[list[Exclusion]] = relationship(
        primaryjoin="UnlearnRequest.id == foreign(Exclusion.request_id)", order_by=Exclusion.id
    )
    scope_note: Mapped[Blob | None] = relationship(foreign_keys=scope_key)
    reason_note: Mapped[Blob | None] = relationship(foreign_keys=reason_key)
    extension_note: Mapped[Blob | None] = relationship(foreign_keys=extension_key)

    @property
    def verdict(self) -> Verdict | None:
        return self.report.verdict if self.report else None

    @property
    def scope(self) -> Scope:
        """What has to stay out of the model."""
        return Scope.union(row.scope for row in self.exclusions if row.lifted != "readmitted")
