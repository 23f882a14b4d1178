"""A worker's whole view of the server: claim a job, learn what it is, report on it, and publish."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property

from sqlalchemy import select
from sqlalchemy.orm import undefer

from fedforget.errors import FedforgetError
from fedforget.protocol.orders import Binding
from fedforget.protocol.parameters import ExternalParameters
from fedforget.protocol.scope import Scope
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.erasures import (
    artifacts,
    lifecycle,
    preflight,
    promotion,
    publishing,
    relearning,
    requests,
    starts,
    steps,
)
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.lookup import get_request
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.publishing import Result
from fedforget_server.erasures.site_work import SiteOrders
from fedforget_server.erasures.steps import Making
from fedforget_server.registry import clients, datasets, exclusions
from fedforget_server.registry.checkpoints import file_of, get_checkpoint
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import ANYONE, Lineage, Step
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.sums import add_file
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.sites import enrolment, orders

__all__ = [
    "Assignment",
    "Lease",
    "Making",
    "Plan",
    "RecordsFile",
    "Result",
    "SiteOrders",
    "add_file",
    "file_of",
    "lifecycle",
    "relearning",
]

# Has a remote site find the records with these names. It gives the site's answer and its number of
# records, or None if the site is absent.
AskToBind = Callable[[str, frozenset[str]], tuple[Binding, int] | None]


class Assignment:
    """One leased job. Every write first checks that the lease is still this worker's."""

    def __init__(self, backend: Backend, lease: Lease) -> None:
        self.backend, self.lease = backend, lease
        with backend.read() as db:
            job = lease.job(db)
            self.request, self.model = (
                get_request(db, job.request_id),
                get_model(db, job.model_name),
            )
        self.parameters = requests.parameters_of(self.request)
        self.memory_failures = job.memory_failures
        self.orders = SiteOrders(backend, lease, self.parameters.site_deadline)
        self.unknown_marks: Mapping[str, Collection[str]] = {}  # as each remote site says

    def bind_records(self, ask: AskToBind) -> None:
        """Have sites find the records that waiting requests name, before anything rests on them."""
        datasets.bind_exclusions(self.backend, self.model)
        with self.backend.read() as db:
            in_force = exclusions.in_force(db, self.model.name)
            hosted = datasets.by_name(db, self.model.name, "client")
            remote = orders.remote_clients(db, self.model.name) - hosted.keys()
        for row in in_force:
            if not (row.client and row.unbound) or row.promoted_checkpoint_id:
                continue
            answer = ask(row.client, frozenset(row.unbound)) if row.client in remote else None
            if answer or row.client in hosted:
                fault = self._bind(row.id, answer, exclusions.marks_known(in_force, row.client))
                if fault and row.request_id == self.request.id:
                    raise FedforgetError(fault)

    def _bind(
        self, exclusion_id: int, answer: tuple[Binding, int] | None, known: dict[str, list[str]]
    ) -> str | None:
        with self.backend.write() as db:
            job, row = self.lease.job(db), db.get_one(Exclusion, exclusion_id)
            [client] = clients.require(db, self.model.name, [row.client or ""])
            if answer and (why := enrolment.why_rows_may_have_moved(client, *answer)):
                return (
                    f'Site "{client.name}" has only row numbers for ids, and {why}, so they may '
                    "mean other records. Start it on the right file and retry; or give its "
                    "records ids of their own, and file the request with those."
                )
            exclusions.bind(row, known | (answer[0].marks if answer else {}))
            if not row.unbound:
                return None
            if row.request_id == job.request_id:
                job.unmatched = row.unbound
            return f'{len(row.unbound)} of the ids match no record at site "{client.name}".'

    def begin(self) -> None:
        """Settle what the job starts from, as the model is now."""
        with self.backend.write() as db:
            job, request = self.lease.job(db), get_request(db, self.request.id)
            self.plan = plan = requests.plan_for(db, request)
            preflight.check(db, plan, request.method, self.parameters)
            job.input_checkpoint_id, job.stage = plan.original.id, "loading"
            if plan.segment:
                plan.segment.sealed = True
            given = self.parameters
            self.upload = (
                get_checkpoint(db, given.checkpoint)
                if isinstance(given, ExternalParameters)
                else None
            )
            self.start = None if self.upload else starts.find(db, plan, request)
            self.probes = datasets.by_name(db, plan.model.name, "probe")
            first = select(Checkpoint).filter_by(model_name=plan.model.name, kind="registered")
            usable = first.where(Checkpoint.blob_key.is_not(None))
            self.declared_start = db.scalar(usable) if plan.model.clean_start else None
        self._seen = {row.id: row for row in plan.exclusions}
        self._excluded = plan.exclude

    @property
    def can_run_its_method(self) -> bool:
        return not preflight.missing_for(self.plan, self.parameters)

    @cached_property
    def fingerprinted(self) -> Checkpoint | None:
        """A checkpoint whose outputs are known, from code that is known to be right."""
        known = select(Checkpoint).filter_by(model_name=self.model.name)
        known = known.where(Checkpoint.fingerprint.is_not(None)).order_by(Checkpoint.position)
        with self.backend.read() as db:
            return db.scalar(known.options(undefer(Checkpoint.fingerprint)).limit(1))

    def excluded_now(self) -> Scope:
        """With every request accepted since the job began. It is the same object until one is."""
        with self.backend.read() as db:
            for number in set(exclusions.ids_in_force(db, self.model.name)) - self._seen.keys():
                self._seen[number] = db.get_one(Exclusion, number)
                self._excluded |= self._seen[number].scope
        return self._excluded

    @property
    def _audited(self) -> list[Exclusion]:
        audited = {self.request.id, *self.plan.also_forgets}
        return [row for row in self.plan.exclusions if row.request_id in audited]

    @property
    def has_unchecked_ids(self) -> bool:
        return any(row.unbound for row in self._audited)

    @property
    def has_records_out_of_sight(self) -> bool:
        return not self._out_of_sight.isdisjoint(row.id for row in self._audited)

    @property
    def _out_of_sight(self) -> set[int]:
        return steps.out_of_sight(self._seen.values(), self.unknown_marks)

    def report_progress(self, stage: str, progress: float) -> None:
        with self.backend.write() as db:
            job = self.lease.job(db)
            job.stage, job.progress = stage, max(job.progress, progress)

    def find_artifact(self, name: str) -> tuple[Blob, Making] | None:
        with self.backend.read() as db:
            return artifacts.find(db, Lineage(db, get_model(db, self.model.name)), name)

    def save_artifact(
        self, kind: str, name: str, blob: Blob, making: Making | None, *, for_this_job: bool
    ) -> None:
        """Without `making`, it may hold anything, and is never reused."""
        step = self._step(making) if making else Step(clients=[ANYONE])
        with self.backend.write() as db:
            artifacts.save(
                db, self.lease.job(db), kind, name, blob, step, for_this_job=for_this_job
            )

    def drop_artifacts(self, blobs: Collection[Blob]) -> None:
        with self.backend.write() as db:
            artifacts.drop(db, blobs)

    def _step(self, making: Making) -> Step:
        versions = {name: dataset.sha256 for name, dataset in self.plan.hosted.items()}
        return steps.step_of(making, self._seen.values(), self._out_of_sight, versions)

    def publish(self, space: Workspace, result: Result, making: Making) -> None:
        step, audited = self._step(making), [row.id for row in self._audited]
        step = replace(step, edited=audited, left_out=sorted({*step.left_out, *audited}))
        way_back = None
        if self.request.promote_on_pass and result.findings.verdict == "passed":
            with self.backend.read() as db:
                old = promotion.replaced_by(
                    db, get_model(db, self.model.name), self.plan.original.id
                )
            way_back = promotion.way_back(space, self.model, result.blob, old)
        publishing.publish(self.backend, self.lease, self.plan, result, step, way_back)
