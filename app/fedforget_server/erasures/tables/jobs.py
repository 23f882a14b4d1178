from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget.protocol.api.requests import State
from fedforget.protocol.findings import Verdict
from fedforget_server.core.database import Table, now
from fedforget_server.core.storage.blobs import Blob

LEASED: tuple[State, ...] = ("running", "waiting")
OPEN: tuple[State, ...] = ("queued", *LEASED)
PARKED = "waiting for the pipeline"  # the stage of a job that no worker has, until its run ends


class Job(Table):
    """One attempt at a batch of requests; or, with none, a check of the model."""

    __tablename__ = "jobs"

    position: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    # The first of its batch. Each request names its job, so those rows are the whole batch.
    request_id: Mapped[str | None] = mapped_column(ForeignKey("unlearn_requests.id"), index=True)
    batch_size: Mapped[int] = mapped_column(default=0)
    batch_key: Mapped[str | None]  # requests with the same one may join it, until it starts
    scheduled_for: Mapped[datetime | None]  # until then it is not in its model's line
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"))
    queue: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    state: Mapped[State] = mapped_column(String, default="queued", index=True)
    progress: Mapped[float] = mapped_column(default=0)
    stage: Mapped[str | None]
    waiting_for: Mapped[list[str]] = mapped_column(default=list)
    error: Mapped[str | None]

    fence: Mapped[int] = mapped_column(default=0)  # goes up with each lease
    tries: Mapped[int] = mapped_column(default=0)
    memory_failures: Mapped[int] = mapped_column(default=0)
    # Leased: when the lease runs out. Queued: the end of its back-off.
    deadline: Mapped[datetime] = mapped_column(default=now)

    input_checkpoint_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"))
    checkpoint_id: Mapped[str | None] = mapped_column(ForeignKey("checkpoints.id"), index=True)
    verdict: Mapped[Verdict | None] = mapped_column(String)  # the best that its batch got
    summary: Mapped[str | None]
    # What it did and found, for all the data together. No report shows the whole of this.
    work: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    # Its batch, and the earlier requests whose data it also audited.
    audited: Mapped[list[str]] = mapped_column(default=list, deferred=True)
    parts: Mapped[list[dict[str, Any]] | None] = mapped_column(deferred=True)  # see `reports.parts`
    unmatched: Mapped[list[str]] = mapped_column(default=list)  # names that its site did not know
    # Fingerprints of records to forget that were also in the hold-out or a probe.
    copies: Mapped[list[str]] = mapped_column(default=list, deferred=True)
    seconds_per_example: Mapped[float | None]
    check: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)  # settings, then findings

    @property
    def label(self) -> str:
        return f"Request {self.request_id}" if self.request_id else "A check"

    @property
    def starts_at(self) -> datetime | None:
        """While it waits for its model's schedule."""
        is_waiting = self.state == "queued" and self.scheduled_for and self.scheduled_for > now()
        return self.scheduled_for if is_waiting else None

    @property
    def is_parked(self) -> bool:
        return (self.state, self.stage) == ("waiting", PARKED)


class PipelineRun(Table):
    """A retraining that the operator's own system does for a job. Its weights are artifacts."""

    __tablename__ = "pipeline_runs"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    start_id: Mapped[str | None] = mapped_column(
        ForeignKey("checkpoints.id")
    )  # None: fresh weights
    kept: Mapped[list[str]]  # tensors that fresh weights did not replace
    withheld: Mapped[list[int]]  # the exclusions that every round has to keep
    # For each client that loses records: how many it had trained on, and how many its site keeps.
    counts: Mapped[dict[str, Any]]
    rounds_due: Mapped[int]
    rounds_done: Mapped[int] = mapped_column(default=0)
    clients: Mapped[list[str]] = mapped_column(default=list)
    staged_sha256: Mapped[str | None]  # of uploads: the next round's result, and the last one's
    last_sha256: Mapped[str | None]
    trusted_rounds: Mapped[int] = mapped_column(default=0)
    finished: Mapped[bool] = mapped_column(default=False)


class Artifact(Table):
    """Tensors that a job keeps for later: a generator, a reference model, a point to resume from.

    With `job_id`, it goes when that job ends; but a failed job's progress is kept for a retry.
    """

    __tablename__ = "artifacts"

    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    step: Mapped[dict[str, Any]]  # a `provenance.Step`
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), index=True)
    blob_key: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)

    blob: Mapped[Blob] = relationship(lazy="joined")
