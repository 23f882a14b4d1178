"""What the coordinator vouches for in a report. It holds no record id, client name or reason."""

from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.provenance import exposure
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.registry import clients
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.provenance import Lineage


def predicate_of(job: Job) -> dict[str, Any]:
    return statements.read(job.report or {}).predicate


def sign(
    backend: Backend,
    db: Session,
    lineage: Lineage,
    request: UnlearnRequest,
    job: Job,
    work: dict[str, Any],
) -> dict[str, Any]:
    """`work` is what the job did and found. All that is said of this one request is added here."""
    result = get_checkpoint(db, job.checkpoint_id or "")
    provenance = lineage.of(result.id)
    others = [row for row in lineage.in_force if row.request_id != request.id]
    seen = {row.request_id for row in others if exposure(provenance, row.scope) != "never"}
    pseudonyms = clients.pseudonyms(db, request.model_name, request.clients)
    seq, last_hash = log.head(db)
    claims = {
        "request": request.id,
        "reference": request.reference,
        "job": job.id,
        "job_of_request": job.request_id,
        "model": request.model_name,
        "issued_at": log.timestamp(now()),
        "received_on": request.received_on.isoformat(),
        "ground": request.ground,
        "scope": {
            "granularity": request.granularity,
            "clients": pseudonyms,
            "records": request.record_count,
            **_people(request),
            "classes": [lineage.model.classes[index] for index in request.classes],
            "commitment": request.scope_commitment,
            "earlier_requests_included": [each for each in job.audited if each != request.id],
            "other_requests_left_out": len({row.request_id for row in others} - seen),
        },
        "exact": exposure(provenance, request.scope) == "never",
        "attempts": max(_attempts(db, request), 1),
        "log": {"seq": seq, "hash": last_hash},
    }
    report = statements.Statement(statements.REPORT, result.id, result.sha256, work | claims)
    return statements.sign(report, keys.current(db, backend.settings))


def _people(request: UnlearnRequest) -> dict[str, int]:
    counts = [row.matched for row in request.exclusions if row.names_people]
    if not counts:
        return {}
    return {
        "people": request.subject_count,
        "sites": sum(map(bool, counts)),
        "sites_asked": len(counts),
        "sites_unanswered": counts.count(None),
    }


def _attempts(db: Session, request: UnlearnRequest) -> int:
    """For this same data, by any request or method: a verdict cannot be quietly tried for again."""
    audited = (
        select(func.count())
        .select_from(Job)
        .join(UnlearnRequest, UnlearnRequest.id == Job.request_id)
        .where(Job.state == "succeeded", Job.model_name == request.model_name)
        .where(UnlearnRequest.scope_digest == request.scope_digest)
    )
    return db.scalar(audited) or 0
