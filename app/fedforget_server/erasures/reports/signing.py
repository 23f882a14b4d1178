"""What the coordinator vouches for in a report.

It holds no record id, client name or reason, and names no other request.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.provenance import exposure
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.erasures.reports import parts
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import Report, UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.registry import clients
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.provenance import Lineage

AT_ONCE = 500  # reports that are held in memory


def sign(
    backend: Backend,
    db: Session,
    lineage: Lineage,
    job: Job,
    requests: Sequence[UnlearnRequest],
    *,
    is_their_job: bool,
) -> None:
    """Give each a report on the job's result, unless it has one."""
    result, part_of = get_checkpoint(db, job.checkpoint_id or ""), parts.by_request(job.parts)
    provenance, standing = lineage.of(result.id), {row.request_id for row in lineage.in_force}
    left_out = standing - {
        row.request_id for row in lineage.in_force if exposure(provenance, row.scope) != "never"
    }
    known, key = clients.of_model(db, job.model_name), keys.current(db, backend.settings)
    seq, last_hash = log.head(db)
    of_the_job: parts.Work = {
        "job": job.id,
        "own_job": is_their_job,
        "model": job.model_name,
        "issued_at": log.timestamp(now()),
        "log": {"seq": seq, "hash": last_hash},
    }

    def report(request: UnlearnRequest, attempts: int) -> dict[str, Any]:
        classes = [lineage.model.classes[index] for index in request.classes]
        claims = parts.work_for(job.work or {}, part_of[request.id], classes) | of_the_job
        claims |= {
            "request": request.id,
            "reference": request.reference,
            "received_on": request.received_on.isoformat(),
            "ground": request.ground,
            "scope": {
                "granularity": request.granularity,
                "clients": [known[name].pseudonym for name in request.clients],
                "records": request.record_count,
                **_people(request),
                "classes": classes,
                "commitment": request.scope_commitment,
                "other_requests_audited": len(job.audited) - 1,
                "other_requests_left_out": len(left_out) - (request.id in left_out),
            },
            "exact": exposure(provenance, request.scope) == "never",
            "attempts": attempts,
        }
        statement = statements.Statement(statements.REPORT, result.id, result.sha256, claims)
        return {
            "request_id": request.id,
            "job_id": job.id,
            "verdict": claims["verdict"],
            "summary": " ".join(claims["reasons"]),
            "envelope": statements.sign(statement, key),
        }

    for first in range(0, len(requests), AT_ONCE):
        some = requests[first : first + AT_ONCE]
        theirs = select(Report.request_id).where(Report.request_id.in_([each.id for each in some]))
        signed, earlier = set(db.scalars(theirs.filter_by(job_id=job.id))), _tries(db, job, some)
        if rows := [report(r, earlier[r.scope_digest] + 1) for r in some if r.id not in signed]:
            db.execute(insert(Report), rows)
    for request in requests:
        db.expire(request, ["report"])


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


def _tries(db: Session, job: Job, requests: Sequence[UnlearnRequest]) -> Counter[str]:
    """Other jobs' results for the same data: a verdict cannot be quietly tried for again."""
    audited = (
        select(UnlearnRequest.scope_digest, Report.job_id)
        .join(Report, Report.request_id == UnlearnRequest.id)
        .where(UnlearnRequest.model_name == job.model_name, Report.job_id != job.id)
        .where(UnlearnRequest.scope_digest.in_({each.scope_digest for each in requests}))
    )
    return Counter(digest for digest, _ in db.execute(audited.distinct()))
