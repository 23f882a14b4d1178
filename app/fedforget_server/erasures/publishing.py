"""The one transaction in which a job's checkpoint, report and log event come to exist."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.api.requests import PromoteIn
from fedforget.protocol.findings import Findings
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import lifecycle, promotion
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.registry import checkpoints, history
from fedforget_server.registry.tables.checkpoints import Checkpoint


@dataclass(frozen=True)
class Result:
    blob: Blob
    exact: bool
    findings: Findings
    account: dict[str, Any]  # the worker's part of the report
    fingerprint: list[list[float]] | None
    uninvolved: list[str]
    seconds_per_example: float | None


def publish(backend: Backend, lease: lifecycle.Lease, plan: Plan, result: Result) -> None:
    with backend.write() as db:
        job = lease.job(db)
        request = get_request(db, job.request_id)
        checkpoint = _add_checkpoint(db, plan, request, result)
        job.checkpoint_id, job.progress = checkpoint.id, 1
        job.verdict, job.summary = result.findings.verdict, " ".join(result.findings.reasons)
        job.uninvolved, job.seconds_per_example = result.uninvolved, result.seconds_per_example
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
        claims = _claims(db, plan, request, job) | result.account
        report = statements.Statement(statements.REPORT, checkpoint.id, checkpoint.sha256, claims)
        job.report = statements.sign(report, keys.current(db, backend.settings))
        if request.promote_on_pass and job.verdict == "passed":
            _promote_if_possible(db, request)


def _add_checkpoint(db: Session, plan: Plan, request: UnlearnRequest, result: Result) -> Checkpoint:
    # Retrained weights owe nothing to the recorded updates, so their history starts empty.
    parent = None if result.exact else history.get_segment(db, plan.start.stretch_id)
    stretch = history.fork(db, plan.model.name, parent, without=plan.forget.clients)
    stretch.sealed = True
    return checkpoints.add(
        db,
        "unlearned",
        result.blob,
        parent_id=plan.start.id,
        forgets=list(dict.fromkeys([*plan.start.forgets, *plan.also_forgets, request.id])),
        last_round=plan.start.last_round,
        stretch_id=stretch.id,
        fingerprint=result.fingerprint,
    )


def _claims(db: Session, plan: Plan, request: UnlearnRequest, job: Job) -> dict[str, Any]:
    """What the coordinator vouches for. No record id, client name or free text is among it."""
    audited = (
        select(func.count())
        .select_from(Job)
        .join(UnlearnRequest, UnlearnRequest.id == Job.request_id)
        .where(Job.state == "succeeded", Job.model_name == request.model_name)
        .where(UnlearnRequest.scope_digest == request.scope_digest)
    )
    seq, last_hash = log.head(db)
    return {
        "request": request.id,
        "job": job.id,
        "model": request.model_name,
        "issued_at": log.timestamp(now()),
        "received_on": request.received_on.isoformat(),
        "ground": request.ground,
        "scope": {
            "granularity": request.granularity,
            "clients": [plan.clients[name].pseudonym for name in request.clients],
            "records": request.record_count,
            "classes": [plan.model.classes[index] for index in request.classes],
            "commitment": request.scope_commitment,
            "earlier_requests_included": plan.also_forgets,
        },
        # For this same data, by any request or method: a verdict cannot be quietly tried for again.
        "attempts": db.scalar(audited),
        "input": {"checkpoint": plan.start.id, "sha256": plan.start.sha256},
        "method": request.method,
        "parameters": request.parameters,
        "log": {"seq": seq, "hash": last_hash},
    }


def _promote_if_possible(db: Session, request: UnlearnRequest) -> None:
    try:
        body = PromoteIn(set_aside_rounds=request.set_aside_rounds)
        promotion.promote(db, request, body, log.SERVICE)
    except ConflictError as refusal:
        record_event(db, log.SERVICE, "request.promotion-refused", request, cause=refusal.code)
