"""Making a request's result the model's head."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import PromoteIn, Promotion
from fedforget.protocol.provenance import exposure, is_no_worse
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.erasures import lifecycle, lookup, people, relearning
from fedforget_server.erasures.lookup import get_request, record_event, result_id
from fedforget_server.erasures.reports import signing
from fedforget_server.erasures.tables.jobs import OPEN, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.registry import base_check, history, staging
from fedforget_server.registry.checkpoints import get_checkpoint, get_head
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import Lineage
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import Round


def promote(backend: Backend, request_id: str, body: PromoteIn, actor: str) -> Promotion:
    with backend.read() as db:
        request = get_request(db, request_id)
        preview = switch(backend, db, request, body.model_copy(update={"dry_run": True}), actor)
        if body.dry_run or request.promoted_at:
            return preview.model_copy(update={"dry_run": body.dry_run})
        model, result = get_model(db, request.model_name), get_checkpoint(db, result_id(request))
        replaced = replaced_by(db, model, result.parent_id)
    with backend.blobs.workspace(model.name) as space:
        way = way_back(space, model, result.blob, replaced)
        note = notes.stage(space, body.override_reason) if body.override_reason else None
        with backend.write() as db:
            return switch(backend, db, get_request(db, request_id), body, actor, note, way)


def replaced_by(db: Session, model: Model, parent_id: str | None) -> list[Blob]:
    """The weights that a trainer held when a result with this parent was begun, and holds now."""
    lineage = Lineage(db, model)
    once_the_head = set(lineage.line(model.head_checkpoint_id))
    line = lineage.line(parent_id)
    found = next(c for c in line if c in once_the_head or lineage.kind(c) != "unlearned")
    held = dict.fromkeys([found, get_head(db, model).id])
    return [blob for each in held if (blob := get_checkpoint(db, each).blob)]


def way_back(
    space: Workspace, model: Model, new: Blob | None, old: list[Blob]
) -> base_check.WayBack | None:
    return base_check.way_back(space, model.spec.manifest, new, old) if new and old else None


def obstacle(
    db: Session, lineage: Lineage, result: Checkpoint, head: Checkpoint
) -> ConflictError | None:
    """Why a result can no longer be promoted, whatever the operator allows."""
    last_round = db.get(Round, result.last_round)
    if result.purged or (last_round and last_round.set_aside) or _undoes(db, lineage, result, head):
        return ConflictError(
            "overtaken",
            "Another erasure was promoted after this result was made, and it would undo that one. "
            "Retry the request; or, for a checkpoint made elsewhere, file a newer one.",
        )
    new = lineage.ancestors([result.id]) - lineage.ancestors([head.id])
    if cancelled := lineage.cancelled_but_left_out(map(lineage.step, new)):
        return ConflictError(
            "lacks-cancelled-data",
            f"This result also lacks the data of request {listed(cancelled)}, which was cancelled "
            "since. Retry the request, to bring that data back.",
        )
    return None


def _undoes(db: Session, lineage: Lineage, result: Checkpoint, head: Checkpoint) -> bool:
    """A result from before the latest promotion must be as free of all erased data as that was."""
    latest = next((c for c in lineage.line(head.id) if lineage.kind(c) == "unlearned"), None)
    if latest is None:
        return False
    if latest in lineage.line(result.id) and not _has_an_older_upload(db, lineage, result, head):
        return False
    provenance = lineage.of(result.id)
    return not all(
        is_no_worse(provenance, lineage.of(promoted), row.scope)
        for row in lineage.in_force
        for promoted in {row.promoted_checkpoint_id, row.promoted_checkpoint_id and latest}
        if promoted
    )


def _has_an_older_upload(
    db: Session, lineage: Lineage, result: Checkpoint, head: Checkpoint
) -> bool:
    new = lineage.ancestors([result.id]) - lineage.ancestors([head.id])
    uploads = [get_checkpoint(db, c) for c in new if lineage.kind(c) == "uploaded"]
    latest = select(func.max(UnlearnRequest.promoted_at)).filter_by(model_name=head.model_name)
    promoted_at = db.scalar(latest) if uploads else None
    return promoted_at is not None and any(each.created_at < promoted_at for each in uploads)


def jobs_behind(db: Session, lineage: Lineage, result: Checkpoint) -> dict[str, Job]:
    """For each request that promoting `result` would carry out, the job that audited it.

    An edit can build on results that were never promoted, and a job can audit several requests.
    """
    waiting: dict[str, list[int]] = {}
    for row in lineage.in_force:
        if row.promoted_checkpoint_id is None:
            waiting.setdefault(row.request_id, []).append(row.id)
    jobs: dict[str, Job] = {}
    for checkpoint_id in lineage.line(result.id):
        if lineage.kind(checkpoint_id) != "unlearned":
            break
        job = db.scalars(select(Job).filter_by(checkpoint_id=checkpoint_id)).one()
        jobs = {request_id: job for request_id in job.audited if request_id in waiting} | jobs
    provenance = lineage.of(result.id)
    return {
        request_id: job
        for request_id, job in jobs.items()
        if exposure(provenance, lineage.scope(waiting[request_id])) != "present"
    }


def switch(
    backend: Backend,
    db: Session,
    request: UnlearnRequest,
    body: PromoteIn,
    actor: str,
    note: notes.Note | None = None,
    way: base_check.WayBack | None = None,
) -> Promotion:
    """The part of a promotion that runs in a transaction."""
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
    lineage = Lineage(db, model)
    if refusal := obstacle(db, lineage, result, head):
        raise refusal
    if silent := people.unanswered(request.exclusions, lineage.in_force):
        raise ConflictError(
            "sites-unanswered",
            f"Site {listed(silent)} has not said whether it has the person's records, so the case "
            "stays open. Start it with `subjects`, then retry. To go ahead at the other sites, "
            "file a request for each with `client`.",
        )
    later = [r for r in history.live_rounds(db, model.name) if r.position > result.last_round]
    if later and not body.set_aside_rounds:
        raise ConflictError(
            "training-went-on",
            f"{len(later)} round(s) were recorded after this result's starting point. Promote "
            'with "set_aside_rounds" to leave them out of the model, or retry the request.',
        )
    jobs = jobs_behind(db, lineage, result)
    unproven = [job for job in dict.fromkeys(jobs.values()) if job.verdict != "passed"]
    if unproven and body.override_reason is None:
        raise ConflictError(
            "not-passed",
            f"The verdict of {listed([job.request_id for job in unproven])} is "
            f'{unproven[0].verdict}. To promote all the same, give an "override_reason".',
        )
    _check_the_verdict_still_holds(lineage, request, result)
    carried_out = [each for each in lookup.unpromoted(db, model.name) if each.id in jobs]
    if not body.dry_run:
        model.head_checkpoint_id = result.id
        if way:
            model.ways_back = [*model.ways_back, way][-base_check.PROMOTIONS_REMEMBERED :]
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
                note=note,
            )
            if jobs[each.id].request_id != each.id:
                work = signing.predicate_of(jobs[each.id])
                each.report = signing.sign(backend, db, lineage, each, jobs[each.id], work)
    return Promotion(
        dry_run=body.dry_run,
        checkpoint_id=result.id,
        requests=[each.id for each in carried_out],
        rounds_set_aside=len(later),
    )


def _check_the_verdict_still_holds(
    lineage: Lineage, request: UnlearnRequest, result: Checkpoint
) -> None:
    report = signing.predicate_of(request.job)
    rests_on_one = report["exact"] and report.get("assumptions")
    if rests_on_one and lineage.exposure(result.id, request.scope) != "never":
        raise ConflictError(
            "declaration-withdrawn",
            f"The result of request {request.id} rests on a declaration that has been withdrawn. "
            "Retry the request.",
        )


def _mark_promoted(db: Session, request: UnlearnRequest, job: Job, result: Checkpoint) -> None:
    """Its job becomes the one whose work is now in the model."""
    if request.job.state in OPEN:
        lifecycle.finish(db, request.job, "cancelled")
    request.job_id, request.promoted_at, request.promoted_checkpoint_id = job.id, now(), result.id
    request.signs = relearning.signs_of(request, signing.predicate_of(job)) or None
    for exclusion in request.exclusions:
        exclusion.promoted_checkpoint_id = result.id
