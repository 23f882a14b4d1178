"""Making a request's result the model's head."""

from itertools import groupby
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.api.requests import PromoteIn, Promotion
from fedforget.protocol.findings import Verdict
from fedforget.protocol.provenance import exposure, is_no_worse
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.erasures import batches, lookup, people, relearning
from fedforget_server.erasures.lookup import get_request, record_events, result_id
from fedforget_server.erasures.reports import parts, signing
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.registry import base_check, exclusions, history, staging
from fedforget_server.registry.checkpoints import get_checkpoint, get_head
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import Lineage
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import Round


class Audited(NamedTuple):
    request: UnlearnRequest
    job: Job
    verdict: Verdict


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
        with backend.write(model.name) as db:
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
    if silent := people.unanswered(request.exclusions, exclusions.whole(db, model.name).clients):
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
    carried = _carried_out(
        db, lineage, request, result, overriding=body.override_reason is not None
    )
    if (
        unproven := [each for each in carried if each.verdict != "passed"]
    ) and not body.override_reason:
        raise ConflictError(
            "not-passed",
            f"The verdict of {listed([each.request.id for each in unproven])} is "
            f'{unproven[0].verdict}. To promote all the same, give an "override_reason".',
        )
    _check_the_verdicts_still_hold(lineage, request, carried)
    if not body.dry_run:
        model.head_checkpoint_id = result.id
        if way:
            model.ways_back = [*model.ways_back, way][-base_check.PROMOTIONS_REMEMBERED :]
        for overtaken in later:
            overtaken.set_aside = True
        staging.abandon_all(db, model.name)
        by_job = _mark_promoted(db, model, carried, result)
        details = {
            "checkpoint": result.id,
            "previous_head": head.id,
            "rounds_set_aside": len(later),
        }
        builds_on_a_doubt = any(job.verdict != "passed" for job in by_job)
        overridden = {each.request.id for each in (carried if builds_on_a_doubt else unproven)}
        # The reason may name a person, so it goes only to the requests that it is about.
        for is_about_it, some in groupby(
            (each.request for each in carried), lambda r: r is request or r.id in overridden
        ):
            record_events(
                db,
                actor,
                "request.promoted",
                list(some),
                lambda each: details | {"overridden": each.id in overridden},
                note if is_about_it else None,
            )
        for job, requests in by_job.items():
            signing.sign(backend, db, lineage, job, requests, is_their_job=False)
    return Promotion(
        dry_run=body.dry_run,
        checkpoint_id=result.id,
        requests=[each.request.id for each in carried],
        rounds_set_aside=len(later),
    )


def _carried_out(
    db: Session, lineage: Lineage, named: UnlearnRequest, result: Checkpoint, *, overriding: bool
) -> list[Audited]:
    """A request that alone is in doubt holds up no other. Without an override, it stays open."""
    jobs, model = jobs_behind(db, lineage, result), lineage.model
    part_of = {job: parts.by_request(job.parts) for job in set(jobs.values())}
    leaving, in_the_head = (
        exclusions.whole(db, model.name).clients,
        lineage.line(model.head_checkpoint_id),
    )
    carried = []
    for request in lookup.unpromoted(db, model.name, lookup.WITH_EXCLUSIONS):
        if not (job := jobs.get(request.id)) or people.unanswered(request.exclusions, leaving):
            continue
        verdict, _ = parts.verdict_of(job.work or {}, part_of[job][request.id])
        is_unproven_work = job.verdict != "passed" and job.checkpoint_id not in in_the_head
        is_asked_for = request is named or (overriding and job is named.job)
        if verdict == "passed" or is_unproven_work or is_asked_for:
            carried.append(Audited(request, job, verdict))
    return carried


def _check_the_verdicts_still_hold(
    lineage: Lineage, named: UnlearnRequest, carried: list[Audited]
) -> None:
    assert named.report
    report = statements.read(named.report.envelope).predicate
    said_exact = [(named, named.job)] if report["exact"] and report.get("assumptions") else []
    said_exact += [
        (request, job)
        for request, job, verdict in carried
        if verdict == "passed" and job.parts and (job.work or {})["exact"]
    ]
    for request, job in said_exact:
        if lineage.exposure(job.checkpoint_id or "", request.scope) != "never":
            raise ConflictError(
                "declaration-withdrawn",
                f"The result of request {named.id} rests on a declaration that has been withdrawn. "
                "Retry the request.",
            )


def _mark_promoted(
    db: Session, model: Model, carried: list[Audited], result: Checkpoint
) -> dict[Job, list[UnlearnRequest]]:
    """Each one's job becomes the one whose work is now in the model."""
    by_job, moment = dict[Job, list[UnlearnRequest]](), now()
    for request, job, _ in carried:
        by_job.setdefault(job, []).append(request)
        request.promoted_at, request.promoted_checkpoint_id = moment, result.id
        request.signs = relearning.signs_of(model, request, job.work or {}) or None
        for exclusion in request.exclusions:
            exclusion.promoted_checkpoint_id = result.id
    for job, requests in by_job.items():
        batches.move(db, requests, job)
    return by_job
