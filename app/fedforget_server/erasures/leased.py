"""What any leased job may do, whether it serves a request or checks a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import undefer

from fedforget.protocol.api.drills import CheckIn, Finding
from fedforget.protocol.parameters import AutoParameters
from fedforget.protocol.scope import Scope
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import artifacts, lifecycle, planning, preflight
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.site_work import SiteOrders
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.registry import clients
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import ANYONE, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.rounds import Round, Update


@dataclass(frozen=True)
class RecordedUpdate:
    """A client's part in a round, of which enough is still stored to replay it."""

    round: Round
    base: Blob
    delta: Blob
    examples: float


class LeasedJob:
    """Every write first checks that the lease is still this worker's."""

    plan: planning.Plan

    def __init__(self, backend: Backend, lease: Lease, job: Job, site_deadline: float) -> None:
        self.backend, self.lease, self.memory_failures = backend, lease, job.memory_failures
        with backend.read() as db:
            self.model = get_model(db, job.model_name)
        self.orders = SiteOrders(backend, lease, job.model_name, site_deadline)

    @cached_property
    def fingerprinted(self) -> Checkpoint | None:
        """A checkpoint whose outputs are known, from code that is known to be right."""
        known = select(Checkpoint).filter_by(model_name=self.model.name)
        known = known.where(Checkpoint.fingerprint.is_not(None)).order_by(Checkpoint.position)
        with self.backend.read() as db:
            return db.scalar(known.options(undefer(Checkpoint.fingerprint)).limit(1))

    def report_progress(self, stage: str, progress: float) -> None:
        with self.backend.write(self.model.name) as db:
            job = self.lease.job(db)
            job.stage, job.progress = stage, max(job.progress, progress)

    def keep_for_sites(self, name: str, blob: Blob) -> None:
        """Weights that go with an order. They may hold anything, and are never reused."""
        step = Step(clients=[ANYONE])
        with self.backend.write(self.model.name) as db:
            artifacts.save(
                db, self.lease.job(db), "site input", name, blob, step, for_this_job=True
            )

    def drop_artifacts(self, blobs: Collection[Blob]) -> None:
        with self.backend.write(self.model.name) as db:
            artifacts.drop(db, blobs)

    def recorded_update(self, client: str, *, latest: bool) -> RecordedUpdate | None:
        stored = select(Update).filter_by(model_name=self.model.name, client=client, committed=True)
        with self.backend.read() as db:
            updates = {
                (update.run, update.number): update
                for update in db.scalars(stored.where(Update.blob_key.is_not(None)))
            }
            for past in self.plan.rounds[:: -1 if latest else 1]:
                update = updates.get((past.run, past.number))
                if update and update.blob and (base := get_checkpoint(db, past.base_id).blob):
                    return RecordedUpdate(past, base, update.blob, update.examples)
        return None

    def note_replays(self, by_client: Mapping[str, dict[str, Any]]) -> None:
        with self.backend.write(self.model.name) as db:
            self.lease.job(db)
            for client in clients.require(db, self.model.name, by_client):
                client.replayed = by_client[client.name]


class Drill(LeasedJob):
    def __init__(self, backend: Backend, lease: Lease) -> None:
        with backend.read() as db:
            job = lease.job(db)
            settings = CheckIn.model_validate(job.check)
        super().__init__(backend, lease, job, settings.site_deadline)
        with backend.read() as db:
            self.plan = planning.plan(db, self.model, Scope(), "auto", AutoParameters().quorum)
        self.why_sites_may_not_train = preflight.why_sites_may_not_train(self.model)

    def publish(
        self, findings: list[Finding], recipe: str, seconds_per_example: float | None
    ) -> None:
        with self.backend.write(self.model.name) as db:
            job = self.lease.job(db)
            job.seconds_per_example, job.progress = seconds_per_example, 1
            timed = replace(self.plan, model=get_model(db, self.model.name))
            options = preflight.preflight(db, timed, "auto", AutoParameters()).methods
            ready = all(finding.status != "problem" for finding in findings)
            job.check = {
                "ready": ready,
                "recipe": recipe,
                "findings": [finding.model_dump() for finding in findings],
                "methods": [
                    o.model_dump() for o in options if o.method in {"auto", "retrain", "pipeline"}
                ],
            }
            lifecycle.finish(db, job, "succeeded")
            log.record(
                db, log.SERVICE, "model.checked", model=self.model.name, job=job.id, ready=ready
            )
