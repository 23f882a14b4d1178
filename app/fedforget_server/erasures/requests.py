"""Accepting, cancelling and retrying requests."""

from dataclasses import fields
from datetime import timedelta
from typing import Any

from sqlalchemy.orm import Session

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.api.requests import (
    FINISHED,
    PARAMETER_ADAPTERS,
    Preflight,
    UnlearnRequestIn,
)
from fedforget.protocol.parameters import AutoParameters, Method, Parameters, PipelineParameters
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import new_id, now
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import ConflictError, InvalidError
from fedforget_server.core.storage.blobs import keep
from fedforget_server.erasures import legal, lifecycle, people, planning, preflight, scopes
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import notes
from fedforget_server.registry import exclusions
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model


def parameters_of(request: UnlearnRequest) -> Parameters:
    return PARAMETER_ADAPTERS[request.method].validate_python(request.parameters)


def plan_for(db: Session, request: UnlearnRequest, head_id: str | None = None) -> planning.Plan:
    model, quorum = get_model(db, request.model_name), parameters_of(request).quorum
    return planning.plan(
        db, model, request.scope, request.method, quorum, request.position, head_id
    )


def _named(
    backend: Backend, body: UnlearnRequestIn, caller: Caller
) -> tuple[dict[str, Any], list[Exclusion]]:
    with backend.read() as db:
        model = get_model(db, body.model, caller)
        words = scopes.in_words(db, model, body)
    return words, scopes.exclusions_for(backend, model, words)


def _plan_anew(db: Session, body: UnlearnRequestIn, named: list[Exclusion]) -> planning.Plan:
    assert body.parameters is not None
    model, scope = get_model(db, body.model), exclusions.combined(named)
    plan = planning.plan(db, model, scope, body.method, body.parameters.quorum)
    scopes.check_something_remains(plan)
    return plan


def preview(backend: Backend, body: UnlearnRequestIn, caller: Caller) -> Preflight:
    assert body.parameters is not None
    _, named = _named(backend, body, caller)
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


def accept(backend: Backend, body: UnlearnRequestIn, caller: Caller, key: str | None) -> str:
    """Every request is a case of its own, even for data that another has named."""
    assert body.parameters is not None
    if body.received_on and body.received_on > now().date() + timedelta(days=1):  # any time zone
        raise InvalidError("future-date", f"received_on is {body.received_on}, in the future.")
    words, named = _named(backend, body, caller)
    call = IdempotentCall(caller.id, key, body.model_dump_json())
    with backend.blobs.workspace(body.model) as space:
        scope_note, reason = (
            notes.stage(space, words),
            body.reason and notes.stage(space, body.reason),
        )
        with backend.write() as db:
            if made := call.made_before(db):
                return made
            plan = _plan_anew(db, body, named)
            served = _as_served(plan.model, body.method, body.parameters)
            preflight.check(db, plan, *served)
            request = _draft(body, named, scope_note.commitment)
            _serve_as(request, *served)
            if body.subjects:
                people.note_matches(request)
            request.scope_note = keep(db, scope_note.blob)
            request.reason_note = keep(db, reason.blob) if reason else None
            db.add(request)
            lifecycle.enqueue(db, request, has_sites=bool(plan.sites))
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
    lifecycle.wake(backend, body.model)
    return request.id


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
    if request.job.state not in FINISHED:
        lifecycle.finish(db, request.job, "cancelled")
    record_event(db, actor, "request.cancelled", request)


def retry(db: Session, request_id: str, caller: Caller, key: str | None, *, dry_run: bool) -> None:
    """Run it again, as a new job, from the model as it is now."""
    request, attempt = (
        get_request(db, request_id, caller),
        IdempotentCall(caller.id, key, request_id),
    )
    if attempt.made_before(db):
        return
    _check_not_promoted(request, "run again")
    if request.job.state not in FINISHED:
        raise ConflictError("still-running", f"Request {request.id} is {request.job.state}.")
    plan = plan_for(db, request)
    served = _as_served(plan.model, request.method, parameters_of(request))
    scopes.check_something_remains(plan)
    preflight.check(db, plan, *served)
    if dry_run:
        return
    _serve_as(request, *served)
    for exclusion in request.exclusions if request.cancelled else ():
        exclusion.lifted, exclusion.since = None, now()
    request.cancelled = False
    lifecycle.enqueue(db, request, has_sites=bool(plan.sites))
    attempt.remember(db, request.id)
    record_event(db, caller.id, "request.retried", request, job=request.job_id)
