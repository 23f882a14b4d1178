"""A worker's whole view of the server: claim a job, learn what it is, report on it, and publish."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from sqlalchemy import select

from fedforget.protocol.parameters import ExternalParameters
from fedforget.protocol.scope import Scope
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.erasures import (
    artifacts,
    binding,
    helping,
    lifecycle,
    pace,
    people,
    preflight,
    promotion,
    publishing,
    relearning,
    requests,
    starts,
    steps,
)
from fedforget_server.erasures.leased import Drill, LeasedJob, RecordedUpdate
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.lookup import WITH_EXCLUSIONS, batch_of, get_request
from fedforget_server.erasures.pipeline import runs
from fedforget_server.erasures.pipeline.runs import Opening
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.publishing import Result
from fedforget_server.erasures.site_work import Outgoing
from fedforget_server.erasures.steps import Making
from fedforget_server.erasures.tables.jobs import PipelineRun
from fedforget_server.registry import datasets, exclusions
from fedforget_server.registry.checkpoints import file_of, get_checkpoint
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import Lineage, Step
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.sums import add_file
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model

__all__ = [
    "Assignment",
    "Drill",
    "Exclusion",
    "Lease",
    "LeasedJob",
    "Making",
    "Model",
    "Opening",
    "Outgoing",
    "Plan",
    "RecordedUpdate",
    "RecordsFile",
    "Result",
    "add_file",
    "file_of",
    "helping",
    "lifecycle",
    "pace",
    "people",
    "relearning",
]


class Assignment(LeasedJob):
    """A job that serves a batch of requests, which all have one method and its parameters."""

    def __init__(self, backend: Backend, lease: Lease) -> None:
        with backend.read() as db:
            job = lease.job(db)
            self.request = get_request(db, job.request_id or "")
            self.run = db.get(PipelineRun, job.id)
        self.parameters = requests.parameters_of(self.request)
        super().__init__(backend, lease, job, self.parameters.site_deadline)
        self.unknown_marks: Mapping[str, Collection[str]] = {}  # as each remote site says

    def wait_for_the_run(self) -> bool:
        """True if its run is still open: a worker that stopped may have handed the job back."""
        if self.run is None:
            return False
        with self.backend.write(self.model.name) as db:
            job = self.lease.job(db)
            self.run = db.get_one(PipelineRun, job.id)
            if not self.run.finished:
                lifecycle.park(db, job)
        return not self.run.finished

    def bind_records(self, ask: binding.AskToBind) -> None:
        binding.bind_waiting(self.backend, self.lease, self.model, ask)

    def begin(self) -> None:
        """Settle what the job starts from, as the model is now."""
        with self.backend.write(self.model.name) as db:
            job = self.lease.job(db)
            self.batch = batch_of(db, job, WITH_EXCLUSIONS)
            self.request = request = self.batch[0]
            self.plan = plan = requests.plan_for(
                db, self.batch, job.input_checkpoint_id if self.run else None
            )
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
            if self.run:
                self.start = starts.at(db, plan, self.run.start_id) if self.run.start_id else None
            else:
                self.start = None if self.upload else starts.find(db, plan, request)
            self.probes = datasets.by_name(db, plan.model.name, "probe")
            first = select(Checkpoint).filter_by(model_name=plan.model.name, kind="registered")
            usable = first.where(Checkpoint.blob_key.is_not(None))
            self.declared_start = db.scalar(usable) if plan.model.clean_start else None
        self._seen = {row.id: row for row in plan.exclusions}
        self._excluded = plan.exclude
        # The exclusions of each request that its audit is on.
        self.audited: dict[str, list[Exclusion]] = {
            request_id: [] for request_id in (*plan.also_forgets, *(each.id for each in self.batch))
        }
        for row in plan.exclusions:
            if row.request_id in self.audited:
                self.audited[row.request_id].append(row)

    @property
    def can_run_its_method(self) -> bool:
        return not preflight.missing_for(self.plan, self.parameters)

    def excluded_now(self) -> Scope:
        """With every request accepted since the job began. It is the same object until one is."""
        with self.backend.read() as db:
            if new := set(exclusions.ids_in_force(db, self.model.name)) - self._seen.keys():
                rows = exclusions.in_force_from(db, self.model.name, min(new))
                self._seen |= {row.id: row for row in rows if row.id in new}
                self._excluded |= exclusions.combined(self._seen[number] for number in new)
        return self._excluded

    def out_of_sight(self) -> set[int]:
        return steps.out_of_sight(self._seen.values(), self.unknown_marks)

    def find_artifact(self, name: str) -> tuple[Blob, Making] | None:
        with self.backend.read() as db:
            return artifacts.find(db, Lineage(db, get_model(db, self.model.name)), name)

    def save_artifact(self, kind: str, name: str, blob: Blob, making: Making) -> None:
        step, is_progress = self._step(making), kind == "progress"
        with self.backend.write(self.model.name) as db:
            artifacts.save(db, self.lease.job(db), kind, name, blob, step, for_this_job=is_progress)

    def open_run(self, opening: Opening) -> None:
        with self.backend.write(self.model.name) as db:
            runs.open_run(db, self.lease.job(db), self.plan, opening)

    def result_of_the_run(self) -> tuple[Blob, Scope]:
        """Its weights, and what all its rounds withheld."""
        assert self.run
        with self.backend.read() as db:
            latest = runs.weights(db, self.lease.job(db), "latest")
            assert latest
            return latest.blob, Lineage(db, self.model).scope(self.run.withheld)

    def _step(self, making: Making) -> Step:
        versions = {name: dataset.sha256 for name, dataset in self.plan.hosted.items()}
        return steps.step_of(making, self._seen.values(), self.out_of_sight(), versions)

    def publish(self, space: Workspace, result: Result, making: Making) -> None:
        step = self._step(making)
        audited = sorted(row.id for rows in self.audited.values() for row in rows)
        if self.run:  # only the exclusions that the run was held to
            withheld = sorted({*step.withheld} & {*self.run.withheld})
            step = replace(
                step,
                withheld=withheld,
                left_out=sorted({*step.left_out, *self.run.withheld}),
                by_pipeline=True,
            )
        step = replace(step, edited=audited, left_out=sorted({*step.left_out, *audited}))
        way_back = None
        if any(each.promote_on_pass for each in self.batch) and result.findings.verdict == "passed":
            with self.backend.read() as db:
                old = promotion.replaced_by(
                    db, get_model(db, self.model.name), self.plan.original.id
                )
            way_back = promotion.way_back(space, self.model, result.blob, old)
        publishing.publish(
            self.backend, self.lease, self.plan, self.audited, result, step, way_back
        )
