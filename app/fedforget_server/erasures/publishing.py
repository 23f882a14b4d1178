"""The one transaction in which a job's checkpoint, report and log event come to exist."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from fedforget.errors import FedforgetError
from fedforget.protocol.api.models import DeclarationsIn
from fedforget.protocol.api.requests import PromoteIn
from fedforget.protocol.assumptions import CLEAN_START
from fedforget.protocol.findings import Findings
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.joined import Joined
from fedforget_server.erasures import lifecycle, promotion
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.reports import signing
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import checkpoints, frozen, history, models
from fedforget_server.registry.base_check import WayBack
from fedforget_server.registry.provenance import Lineage, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint


@dataclass(frozen=True)
class Result:
    blob: Blob
    findings: Findings
    work: dict[str, Any]  # the worker's part of the report
    fingerprint: list[list[float]] | None
    copies: list[str]
    seconds_per_example: float | None


def publish(
    backend: Backend,
    lease: lifecycle.Lease,
    plan: Plan,
    result: Result,
    step: Step,
    way_back: WayBack | None,
) -> None:
    findings, whole = result.findings, frozen.whole(backend.store, plan.model, result.blob)
    with backend.write() as db:
        job = lease.job(db)
        request, model = get_request(db, job.request_id or ""), models.get_model(db, job.model_name)
        if any(a.name == CLEAN_START.name and a.status == "in-doubt" for a in findings.assumptions):
            # Or a purge would spare those weights, and the next job would start from them.
            models.declare(db, model, DeclarationsIn(clean_start=False), log.SERVICE)
        job.audited = [*plan.also_forgets, request.id]
        checkpoint = _add_checkpoint(db, plan, result, whole, step, job.audited)
        lineage = Lineage(db, model)
        rests_on_exactness = findings.exact and findings.verdict == "passed"
        if rests_on_exactness and lineage.exposure(checkpoint.id, plan.forget) != "never":
            raise FedforgetError("A declaration or a data set changed while the job ran. Retry.")
        job.checkpoint_id, job.progress = checkpoint.id, 1
        job.verdict, job.summary = findings.verdict, " ".join(findings.reasons)
        job.copies, job.seconds_per_example = result.copies, result.seconds_per_example
        lifecycle.finish(db, job, "succeeded")
        record_event(
            db,
            log.SERVICE,
            "job.succeeded",
            request,
            job=job.id,
            verdict=job.verdict,
            checkpoint=checkpoint.id,
            sha256=checkpoint.sha256,
        )
        work = result.work | {
            "input": {"checkpoint": plan.original.id, "sha256": plan.original.sha256},
            "method": request.method,
            "parameters": request.parameters,
        }
        job.report = signing.sign(backend, db, lineage, request, job, work)
        if request.promote_on_pass and job.verdict == "passed":
            _promote_if_possible(backend, db, request, way_back)


def _add_checkpoint(
    db: Session, plan: Plan, result: Result, whole: Joined, step: Step, audited: list[str]
) -> Checkpoint:
    original = plan.original
    # Retrained weights owe nothing to the recorded updates, so their history starts empty.
    parent = history.get_segment(db, original.stretch_id) if original.id in step.sources else None
    segment = history.fork(db, plan.model.name, parent, without=plan.forget.clients)
    segment.sealed = True
    return checkpoints.add(
        db,
        "unlearned",
        result.blob,
        whole,
        step,
        parent_id=original.id,
        forgets=list(dict.fromkeys([*original.forgets, *audited])),
        last_round=original.last_round,
        stretch_id=segment.id,
        fingerprint=result.fingerprint,
    )


def _promote_if_possible(
    backend: Backend, db: Session, request: UnlearnRequest, way_back: WayBack | None
) -> None:
    try:
        body = PromoteIn(set_aside_rounds=request.set_aside_rounds)
        promotion.switch(backend, db, request, body, log.SERVICE, way=way_back)
    except ConflictError as refusal:
        record_event(db, log.SERVICE, "request.promotion-refused", request, cause=refusal.code)
