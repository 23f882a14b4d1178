"""Making a request's result the model's head."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import PromoteIn, Promotion
from fedforget.protocol.spec import listed
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.erasures import lifecycle, standing
from fedforget_server.erasures.lookup import record_event, result_id
from fedforget_server.erasures.tables.jobs import OPEN, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import history, staging
from fedforget_server.registry.checkpoints import get_checkpoint, get_head
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.rounds import Round


def is_overtaken(db: Session, request: UnlearnRequest, head: Checkpoint) -> bool:
    """Whether its result could no longer be promoted, whatever the operator allows."""
    if request.job.checkpoint_id is None:
        return False
    result = get_checkpoint(db, request.job.checkpoint_id)
    last_round = db.get(Round, result.last_round)
    return (
        result.purged
        or not set(head.forgets) <= set(result.forgets)
        or bool(last_round and last_round.set_aside)
    )


def promote(db: Session, request: UnlearnRequest, body: PromoteIn, actor: str) -> Promotion:
    if request.promoted_checkpoint_id:
        return Promotion(
            dry_run=body.dry_run,
            checkpoint_id=request.promoted_checkpoint_id,
            requests=[],
            rounds_set_aside=0,
        )
    if request.cancelled:
        raise ConflictError("cancelled", f"Request {request.id} was cancelled.")
    model = get_model(db, request.model_name)
    head, result = get_head(db, model), get_checkpoint(db, result_id(request))
    if is_overtaken(db, request, head):
        raise ConflictError(
            "overtaken",
            f"Another erasure was promoted after request {request.id} was computed, and this "
            "result would undo it. Retry the request.",
        )
    later = [r for r in history.live_rounds(db, model.name) if r.position > result.last_round]
    if later and not body.set_aside_rounds:
        raise ConflictError(
            "training-went-on",
            f"{len(later)} round(s) were recorded after this result's starting point. Promote "
            'with "set_aside_rounds" to leave them out of the model, or retry the request.',
        )
    jobs = _jobs_behind(db, result, head)
    unproven = [job for job in dict.fromkeys(jobs.values()) if job.verdict != "passed"]
    if unproven and body.override_reason is None:
        raise ConflictError(
            "not-passed",
            f"The verdict of {listed([job.request_id for job in unproven])} is "
            f'{unproven[0].verdict}. To promote all the same, give an "override_reason".',
        )
    in_force = standing.requests_in_force(db, model.name)
    carried_out = [r for r in in_force if r.id in jobs]
    if not body.dry_run:
        model.head_checkpoint_id = result.id
        for overtaken in later:
            overtaken.set_aside = True
        staging.abandon_all(db, model.name)
        for each in carried_out:
            _mark_promoted(db, each, jobs[each.id], result)
            record_event(
                db,
                actor,
                "request.promoted",
                each,
                checkpoint=result.id,
                previous_head=head.id,
                rounds_set_aside=len(later),
                overridden=bool(unproven),
                note=body.override_reason,
            )
    return Promotion(
        dry_run=body.dry_run,
        checkpoint_id=result.id,
        requests=[each.id for each in carried_out],
        rounds_set_aside=len(later),
    )


def _jobs_behind(db: Session, result: Checkpoint, head: Checkpoint) -> dict[str, Job]:
    """For each request that `result` adds to the head's, the job that applied it.

    A result can build on others that were never promoted, and a job can apply several requests.
    """
    jobs: dict[str, Job] = {}
    step = result
    while step.parent_id and (added := set(step.forgets) - set(head.forgets)):
        parent = get_checkpoint(db, step.parent_id)
        job = db.scalars(select(Job).filter_by(checkpoint_id=step.id)).one()
        jobs |= dict.fromkeys(added - set(parent.forgets), job)
        step = parent
    return jobs


def _mark_promoted(db: Session, request: UnlearnRequest, job: Job, result: Checkpoint) -> None:
    """Its report becomes that of the job whose work is now in the model."""
    if request.job.state in OPEN:
        lifecycle.finish(db, request.job, "cancelled")
    request.job_id, request.promoted_at, request.promoted_checkpoint_id = job.id, now(), result.id
