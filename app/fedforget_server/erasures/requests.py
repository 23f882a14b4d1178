"""Accepting, cancelling and retrying requests."""

from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.requests import (
    FINISHED,
    PARAMETER_ADAPTERS,
    Preflight,
    UnlearnRequestIn,
)
from fedforget.protocol.parameters import AutoParameters, Method, Parameters, PipelineParameters
from fedforget.protocol.scope import Scope
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import new_id, now
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import ConflictError, InvalidError
from fedforget_server.core.storage.blobs import keep
from fedforget_server.erasures import (
    batches,
    legal,
    lifecycle,
    pace,
    people,
    planning,
    preflight,
    schedules,
    scopes,
)
from fedforget_server.erasures.lookup import (
    WITH_EXCLUSIONS,
    batch_of,
    record_event,
    record_events,
)
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.registry import exclusions
from fedforget_server.registry.datasets import Indexes
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model

WAIT_FOR_THE_NEXT = timedelta(seconds=10)  # so a caller that stops halfway holds nothing up


def parameters_of(request: UnlearnRequest) -> Parameters:
    return PARAMETER_ADAPTERS[request.method].validate_python(request.parameters)


def plan_for(db: Session, batch: Sequence[UnlearnRequest], head_id: str | None = None) -> Plan:
    first, scope = batch[0], Scope.union(request.scope for request in batch)
    model, quorum = get_model(db, first.model_name), parameters_of(first).quorum
    return planning.plan(db, model, scope, first.method, quorum, batch, head_id)


def _named(
    backend: Backend, indexes: Indexes, body: UnlearnRequestIn, caller: Caller
) -> tuple[dict[str, Any], list[Exclusion]]:
    with backend.read() as db:
        model = get_model(db, body.model, caller)
        words = scopes.in_words(db, model, body)
    return words, scopes.exclusions_for(backend, indexes, model, words)


def _plan_anew(db: Session, body: UnlearnRequestIn, named: list[Exclusion]) -> Plan:
    assert body.parameters is not None
    model, scope = get_model(db, body.model), exclusions.combined(named)
    plan = planning.plan(db, model, scope, body.method, body.parameters.quorum)
    scopes.check_something_remains(plan)
    return plan


def preview(backend: Backend, body: UnlearnRequestIn, caller: Caller) -> Preflight:
    assert body.parameters is not None
    with Indexes(backend) as indexes:
        _, named = _named(backend, indexes, body, caller)
    pace.ask_for(backend, body.model)
    with backend.read() as db:
        plan = _plan_anew(db, body, named)
        found = preflight.preflight(db, plan, *_as_served(plan.model, body.method, body.parameters))
    if body.subjects:
        found.matches = people.preview(backend, body.model, named)
    return found


def _as_served(model: Model, method: Method, parameters: Parameters) -> tuple[Method, Parameters]:
    """For a private model, `auto` means the operator's pipeline."""
    if not (model.privacy and isinstance(parameters, AutoParameters)):
        return method, parameters
    shared = {each.name: getattr(parameters, each.name) for each in fields(PipelineParameters)}
    return "pipeline", PipelineParameters(**shared)


def _serve_as(request: UnlearnRequest, method: Method, parameters: Parameters) -> None:
    request.method = method
    request.parameters = PARAMETER_ADAPTERS[method].dump_python(parameters, mode="json")


def _enqueue(db: Session, plan: Plan, batch: list[UnlearnRequest], start: datetime | None) -> Job:
    """Only retrainings share a job. An edit's tests need each request's data by itself."""
    first = batch[0]
    key = (
        batches.key_of(first) if plan.retrains(first.method, parameters_of(first).quorum) else None
    )
    # With sites, at least the audit trains.
    queue = lifecycle.GPU_QUEUE if plan.sites else lifecycle.CPU_QUEUE
    return batches.enqueue(db, batch, queue, key, start)


def _checked_plan(db: Session, body: UnlearnRequestIn, named: list[Exclusion]) -> Plan:
    assert body.parameters is not None
    plan = planning.outline(db, get_model(db, body.model), exclusions.combined(named))
    scopes.check_something_remains(plan)
    method, parameters = _as_served(plan.model, body.method, body.parameters)
    if not plan.retrains(method, parameters.quorum) or preflight.missing_for(plan, parameters):
        preflight.check(db, _plan_anew(db, body, named), method, parameters)
    return plan


def accept(backend: Backend, body: UnlearnRequestIn, caller: Caller, key: str | None) -> str:
    """Every request is a case of its own, even for data that another has named."""
    with Indexes(backend) as indexes:
        request_id = file(backend, indexes, body, caller, key)
    lifecycle.wake(backend, body.model)
    return request_id


def file(
    backend: Backend,
    indexes: Indexes,
    body: UnlearnRequestIn,
    caller: Caller,
    key: str | None,
    *,
    is_one_of_many: bool = False,
) -> str:
    """One of many is not filed twice under one reference, and its job waits for the next."""
    assert body.parameters is not None
    if body.received_on and body.received_on > now().date() + timedelta(days=1):  # any time zone
        raise InvalidError("future-date", f"received_on is {body.received_on}, in the future.")
    words, named = _named(backend, indexes, body, caller)
    call = IdempotentCall(caller.id, key, body.model_dump_json())
    with backend.blobs.workspace(body.model) as space:
        scope_note, reason = (
            notes.stage(space, words),
            body.reason and notes.stage(space, body.reason),
        )
        with backend.write(body.model) as db:
            request = _draft(body, named, scope_note.commitment)
            if made := call.made_before(db) or (is_one_of_many and _twin_of(db, request)):
                return made
            plan = _checked_plan(db, body, named)
            _serve_as(request, *_as_served(plan.model, body.method, body.parameters))
            if body.subjects:
                people.note_matches(request)
                exclusions.index_people(db, request.id, named[0].records or ())
            request.scope_note = keep(db, scope_note.blob)
            request.reason_note = keep(db, reason.blob) if reason else None
            db.add(request)
            is_urgent = body.urgent or body.hold_training  # or training would stop until then
            start = None if is_urgent else schedules.start_for(plan.model, request.due_on)
            job = _enqueue(db, plan, [request], start)
            if is_one_of_many and job.batch_key:
                job.deadline = now() + WAIT_FOR_THE_NEXT
            call.remember(db, request.id)
            record_event(
                db,
                caller.id,
                "request.accepted",
                request,
                granularity=request.granularity,
                method=request.method,
                scope_commitment=request.scope_commitment,
                due_on=request.due_on.isoformat(),
            )
    return request.id


def _twin_of(db: Session, draft: UnlearnRequest) -> str | None:
    """A request that stands, with the same reference, date and data."""
    if draft.reference is None:
        return None
    same = ("model_name", "reference", "received_on", "scope_digest", "is_for_every_site")
    query = select(UnlearnRequest.id).filter_by(**{name: getattr(draft, name) for name in same})
    return db.scalar(query.filter_by(cancelled=False).limit(1))


def _draft(body: UnlearnRequestIn, named: list[Exclusion], commitment: str) -> UnlearnRequest:
    assert body.parameters is not None
    received_on, scope = body.received_on or now().date(), exclusions.combined(named)
    names, classes = sorted(scope.named_clients), sorted(scope.classes)
    records = sorted(named[0].records or ())
    for exclusion in named:
        exclusion.holds_training = body.hold_training
    return UnlearnRequest(
        id=new_id("req"),
        job_id="",
        model_name=body.model,
        exclusions=named,
        clients=names,
        record_count=len(records),
        subject_count=len(records) if body.subjects else 0,
        is_for_every_site=bool(body.subjects and not body.client),
        classes=classes,
        scope_digest=json_sha256([names, records, classes]),
        scope_commitment=commitment,
        received_on=received_on,
        due_on=legal.due_date(received_on),
        **body.model_dump(
            include={"granularity", "reference", "ground"}
            | {"hold_training", "promote_on_pass", "set_aside_rounds"}
        ),
    )


def _check_not_promoted(request: UnlearnRequest, action: str) -> None:
    if request.promoted_at:
        raise ConflictError(
            "already-promoted", f"Request {request.id} was promoted, so it cannot be {action}."
        )


def cancel(db: Session, request: UnlearnRequest, actor: str, *, dry_run: bool) -> None:
    """Withdraw a request: stop its job, and lift its exclusion and its hold."""
    _check_not_promoted(request, "cancelled")
    if dry_run or request.cancelled:
        return
    request.cancelled = True
    for exclusion in request.exclusions:
        exclusion.lifted = "cancelled"
        exclusions.rule_out(exclusion, request.job.unmatched)
    if (job := request.job).state not in FINISHED:
        rest = [each for each in batch_of(db, job) if each is not request]
        if rest and job.started_at and _is_wanted_back(db, request):
            batches.enqueue(db, rest, job.queue, job.batch_key)
        lifecycle.finish(db, batches.split_off(db, request), "cancelled")
    record_event(db, actor, "request.cancelled", request)


def _is_wanted_back(db: Session, cancelled: UnlearnRequest) -> bool:
    """A result that lacks data which no request names any more could not be promoted."""
    return bool(
        cancelled.scope - exclusions.combined(exclusions.in_force(db, cancelled.model_name))
    )


def expedite(db: Session, request: UnlearnRequest, actor: str) -> None:
    if request.job.starts_at:
        request.job.scheduled_for = None
        record_event(db, actor, "request.expedited", request, job=request.job_id)


def retry(
    db: Session, request: UnlearnRequest, caller: Caller, key: str | None, *, dry_run: bool
) -> None:
    """Run it again at once, from the model as it is now.

    What is open of its batch goes with it, unless it was cancelled.
    """
    attempt = IdempotentCall(caller.id, key, request.id)
    if attempt.made_before(db):
        return
    _check_not_promoted(request, "run again")
    if request.job.state not in FINISHED:
        raise ConflictError("still-running", f"Request {request.id} is {request.job.state}.")
    mates = [] if request.cancelled else batch_of(db, request.job, WITH_EXCLUSIONS)
    batch = [each for each in mates if not (each.cancelled or each.promoted_at)] or [request]
    plan = plan_for(db, batch)
    served = _as_served(plan.model, request.method, parameters_of(request))
    scopes.check_something_remains(plan)
    preflight.check(db, plan, *served)
    if dry_run:
        return
    for each in batch:
        _serve_as(each, *served)
    for exclusion in request.exclusions if request.cancelled else ():
        exclusions.restore(exclusion)
    request.cancelled = False
    job = _enqueue(db, plan, batch, None)
    attempt.remember(db, request.id)
    record_events(db, caller.id, "request.retried", batch, lambda _: {"job": job.id})
